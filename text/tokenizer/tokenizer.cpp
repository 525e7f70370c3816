#include "text/tokenizer/tokenizer.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>
#include <variant>

#include "text/streaming.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/splitter.h"
#include "text/tokenizer/unigram.h"
#include "text/tokenizer/word_piece.h"
#include "text/unicode.h"

namespace tessera {
namespace {

// Model files often name only one of the tokens with which their model ends a turn.
constexpr std::string_view kEndSpellings[] = {
    "<|im_end|>",  "<|endoftext|>",   "<|eot_id|>",
    "<|eom_id|>",  "<|end_of_text|>", "<end_of_turn>",
    "<|end|>",     "<|EOT|>",         "<｜end▁of▁sentence｜>",
    "<eos>",       "<turn|>",         "<|tool_response>",
    "<|fim_pad|>", "<|file_sep|>",    "<|repo_name|>",
};

// In the order of InfillTokens.
constexpr std::string_view kInfillSpellings[][3] = {
    {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"},
    {"<fim_prefix>", "<fim_suffix>", "<fim_middle>"},
    {"<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"},
};

// Files leave markers such as <｜User｜>, ｜DSML｜, <|tool_call> and <tool_call|> unflagged.
bool looks_like_control(std::string_view spelling) {
  const auto within = [&](std::string_view open, std::string_view close) {
    return spelling.starts_with(open) && spelling.ends_with(close);
  };
  return within("<|", ">") || within("<", "|>") || within("<｜", "｜>") || spelling == "｜DSML｜";
}

std::optional<InfillTokens> find_infill(const Vocabulary& vocabulary) {
  const auto find = [&](std::string_view spelling) -> std::optional<Token> {
    for (const AddedToken& token : vocabulary.added)
      if (vocabulary.tokens[token.id] == spelling) return token.id;
    return std::nullopt;
  };
  for (const auto& spellings : kInfillSpellings) {
    const auto prefix = find(spellings[0]), suffix = find(spellings[1]),
               middle = find(spellings[2]);
    if (prefix && suffix && middle) return InfillTokens{*prefix, *suffix, *middle};
  }
  return std::nullopt;
}

// Leaves the ids that exist, once each and in order.
void tidy(std::vector<Token>& ids, const Vocabulary& vocabulary) {
  std::erase_if(ids, [&](Token id) { return id < 0 || id >= std::ssize(vocabulary.tokens); });
  std::sort(ids.begin(), ids.end());
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
}

void validate(const Vocabulary& vocabulary) {
  const auto size = std::ssize(vocabulary.tokens);
  if (size == 0) throw TokenizerError("the tokenizer has no tokens");
  const auto check = [&](std::string_view name, std::optional<Token> id) {
    if (id && (*id < 0 || *id >= size))
      throw TokenizerError(
          fmt::format("the tokenizer's {} token is {}, but it has {} tokens", name, *id, size));
  };
  check("BOS", vocabulary.bos);
  check("EOS", vocabulary.eos);
  check("unknown", vocabulary.unknown);
  for (const AddedToken& token : vocabulary.added) check("added", token.id);
  if (const auto& infill = vocabulary.infill)
    for (const Token id : {infill->prefix, infill->suffix, infill->middle}) check("infill", id);

  if (vocabulary.algorithm != Algorithm::Bpe && !vocabulary.unknown)
    throw TokenizerError("the tokenizer has no unknown token");

  const std::vector<float>& scores = vocabulary.scores;
  if ((!scores.empty() || vocabulary.algorithm == Algorithm::Unigram) && std::ssize(scores) != size)
    throw TokenizerError(
        fmt::format("the tokenizer has {} scores for {} tokens", scores.size(), size));
  if (std::any_of(scores.begin(), scores.end(), [](float score) { return std::isnan(score); }))
    throw TokenizerError("one of the tokenizer's scores is not a number");
}

// In gpt-oss's harmony format, <|end|> only closes one of a reply's messages.
bool ends_replies(std::string_view spelling, bool harmony) {
  if (harmony && (spelling == "<|call|>" || spelling == "<|return|>")) return true;
  return !(harmony && spelling == "<|end|>") && std::ranges::count(kEndSpellings, spelling) > 0;
}

// Adds the special tokens and control flags that files leave out.
Vocabulary completed(Vocabulary vocabulary) {
  validate(vocabulary);
  std::vector<Token>& ends = vocabulary.end_tokens;
  if (vocabulary.eos) ends.push_back(*vocabulary.eos);
  for (const auto id : {vocabulary.bos, vocabulary.eos})
    if (id && vocabulary.tokens[*id].starts_with('<') && vocabulary.tokens[*id].ends_with('>') &&
        std::ranges::count(vocabulary.added, *id, &AddedToken::id) == 0)
      vocabulary.added.push_back({.id = *id, .control = true});
  const auto has = [&](std::string_view spelling) {
    return std::ranges::any_of(vocabulary.added, [&](const AddedToken& token) {
      return vocabulary.tokens[token.id] == spelling;
    });
  };
  const bool harmony = has("<|call|>") && has("<|return|>");
  for (AddedToken& token : vocabulary.added) {
    std::string& spelling = vocabulary.tokens[token.id];
    spelling = to_valid_utf8(spelling);
    if (ends_replies(spelling, harmony)) ends.push_back(token.id);
    token.control |= looks_like_control(spelling) || std::ranges::count(ends, token.id) > 0;
  }
  tidy(ends, vocabulary);
  tidy(vocabulary.suppressed, vocabulary);
  if (!vocabulary.infill) vocabulary.infill = find_infill(vocabulary);
  return vocabulary;
}

std::string mark_spaces(std::string_view text) {
  std::string marked;
  for (const char& byte : text) marked += byte == ' ' ? kSpaceMark : std::string_view(&byte, 1);
  return marked;
}

// Appends the added tokens that `finder` sees, and hands each stretch between them to `between`.
template <class Between>
void cut_at_added(const AddedTokenFinder& finder, const MarkedText& text,
                  std::vector<Token>& tokens, Between between) {
  size_t done = 0;
  while (const auto match = finder.find(text, done)) {
    if (match->begin > done) between(done, match->begin);
    tokens.push_back(match->id);
    done = match->end;
  }
  if (done < text.size()) between(done, text.size());
}

using WordEncoder = std::variant<Bpe, WordPiece, Unigram>;

WordEncoder word_encoder(const Vocabulary& vocabulary) {
  if (vocabulary.algorithm == Algorithm::WordPiece) return WordPiece(vocabulary);
  if (vocabulary.algorithm == Algorithm::Unigram) return Unigram(vocabulary);
  return Bpe(vocabulary);
}

}  // namespace

// Added tokens, normalisation, the other added tokens, splitting into words, and encoding those.
class Tokenizer::Pipeline {
 public:
  struct Piece {
    std::string bytes;
    bool control = false;
  };

  explicit Pipeline(Vocabulary source)
      : vocabulary_(completed(std::move(source))),
        normalizer_(vocabulary_.normalization),
        splitter_(vocabulary_.splits),
        encoder_(word_encoder(vocabulary_)) {
    vocabulary_.merges = decltype(vocabulary_.merges)();  // Indexed by now, and large.
    pieces_.reserve(vocabulary_.tokens.size());
    for (const std::string& spelling : vocabulary_.tokens)
      pieces_.push_back({spelled_bytes(spelling, vocabulary_.alphabet)});
    for (const AddedToken& token : vocabulary_.added) index(token);
  }

  const Vocabulary& vocabulary() const { return vocabulary_; }

  const Piece& piece(Token token) const {
    static const Piece unused;
    return token >= 0 && token < std::ssize(pieces_) ? pieces_[token] : unused;
  }

  std::vector<Token> encode(const MarkedText& text, size_t give_up_above,
                            bool continues = false) const {
    std::vector<Token> tokens;
    size_t covered = 0;  // Counted this late because normalising and stripping can shrink a text.
    cut_at_added(raw_tokens_, text, tokens, [&](size_t raw_begin, size_t raw_end) {
      const MarkedText stretch =
          normalize(text.slice(raw_begin, raw_end), continues && raw_begin == 0);
      cut_at_added(normalized_tokens_, stretch, tokens, [&](size_t begin, size_t end) {
        const std::string plain =
            spaced(stretch.str().substr(begin, end - begin), raw_begin + begin == 0, continues);
        if (const Bpe* bpe = std::get_if<Bpe>(&encoder_)) {
          covered += bpe->covered_bytes(plain);
          if (covered / bpe->longest_token() > give_up_above) throw TextTooLong();
        }
        splitter_.split(plain, [&](std::string_view word) {
          const auto encode = [&](const auto& by) {
            return by.encode(word, tokens, give_up_above);
          };
          if (!std::visit(encode, encoder_)) throw TextTooLong();
        });
      });
    });
    if (tokens.size() > give_up_above) throw TextTooLong();
    return tokens;
  }

 private:
  bool sentence_piece() const { return vocabulary_.alphabet == Alphabet::Characters; }

  void index(const AddedToken& token) {
    const std::string& spelling = vocabulary_.tokens[token.id];
    Piece& piece = pieces_[token.id];
    piece.control = token.control;
    if (token.control || !sentence_piece()) piece.bytes = spelling;
    if (token.normalized) {
      normalized_tokens_.add(normalize(MarkedText(spelling)).str(), token);
    } else {
      raw_tokens_.add(spelling, token);
    }
  }

  MarkedText normalize(const MarkedText& text, bool continues = false) const {
    // A prefix that is always added is a normaliser's work; the others are a pre-tokenizer's.
    const bool prefix = vocabulary_.space_prefix == SpacePrefix::Always;
    MarkedText normal(std::string(prefix && !continues ? kSpaceMark : ""));
    const auto append = [&](std::string_view bytes, Mark mark) {
      const std::string composed =
          normalizer_.apply(vocabulary_.nfc ? to_nfc(bytes) : std::string(bytes));
      normal.append(prefix ? mark_spaces(composed) : composed, mark);
    };
    if (normalized_tokens_.has_control() || !vocabulary_.nfc ||
        text.strongest_mark(0, text.size()) == Mark::kLiteral) {
      for (const auto& run : text.runs()) append(run.bytes, run.mark);
    } else {  // Marks have done their work, and characters may compose across their edges.
      append(text.str(), Mark::kClient);
    }
    return normal;
  }

  std::string spaced(std::string text, bool first, bool continues) const {
    if (vocabulary_.algorithm == Algorithm::WordPiece) return text;
    if (sentence_piece()) text = mark_spaces(text);
    if (first && continues) return text;
    const std::string_view space = sentence_piece() ? kSpaceMark : " ";
    const SpacePrefix rule = vocabulary_.space_prefix;
    if ((rule == SpacePrefix::IfMissing || (rule == SpacePrefix::FirstIfMissing && first)) &&
        !text.starts_with(space))
      text.insert(0, space);
    return text;
  }

  Vocabulary vocabulary_;
  Normalizer normalizer_;
  Splitter splitter_;
  WordEncoder encoder_;
  AddedTokenFinder raw_tokens_;
  AddedTokenFinder normalized_tokens_;
  std::vector<Piece> pieces_;
};

Tokenizer::Tokenizer(Vocabulary vocabulary)
    : pipeline_(std::make_shared<Pipeline>(std::move(vocabulary))) {}

std::vector<Token> Tokenizer::encode(std::string_view text, EncodeOptions options) const {
  std::vector<Token> tokens =
      pipeline_->encode(MarkedText(to_valid_utf8(text), !options.parse_special),
                        options.give_up_above, options.continues);
  if (!options.add_special) return tokens;

  const Vocabulary& vocabulary = pipeline_->vocabulary();
  const bool has_bos = !tokens.empty() && tokens.front() == vocabulary.bos;
  const bool has_eos = !tokens.empty() && tokens.back() == vocabulary.eos;
  if (vocabulary.add_bos && vocabulary.bos && !has_bos)
    tokens.insert(tokens.begin(), *vocabulary.bos);
  if (vocabulary.add_eos && vocabulary.eos && !has_eos) tokens.push_back(*vocabulary.eos);
  return tokens;
}

std::vector<Token> Tokenizer::encode(const MarkedText& text, size_t give_up_above) const {
  MarkedText valid;
  for (const auto& run : text.runs()) valid.append(to_valid_utf8(run.bytes), run.mark);
  return pipeline_->encode(valid, give_up_above);
}

std::vector<Token> Tokenizer::encode_chat(const MarkedText& prompt, size_t give_up_above) const {
  std::vector<Token> tokens = encode(prompt, give_up_above);
  const std::optional<Token> start = bos();
  if (!start || !pipeline_->vocabulary().add_bos_to_chats) return tokens;
  // A carelessly indented template prints white space before its BOS.
  const auto first = std::ranges::find_if(tokens, [&](Token token) {
    return token == start || bytes(token).find_first_not_of(" \t\n") != std::string_view::npos;
  });
  if (first == tokens.end() || *first != start) tokens.insert(tokens.begin(), *start);
  return tokens;
}

std::vector<Token> Tokenizer::join_pair(std::span<const Token> first,
                                        std::span<const Token> second) const {
  const Vocabulary& vocabulary = pipeline_->vocabulary();
  std::vector<Token> tokens;
  if (vocabulary.add_bos && vocabulary.bos) tokens.push_back(*vocabulary.bos);
  tokens.insert(tokens.end(), first.begin(), first.end());
  if (vocabulary.eos) tokens.insert(tokens.end(), vocabulary.pair_separators, *vocabulary.eos);
  tokens.insert(tokens.end(), second.begin(), second.end());
  if (vocabulary.add_eos && vocabulary.eos) tokens.push_back(*vocabulary.eos);
  return tokens;
}

std::string Tokenizer::decode(std::span<const Token> tokens, bool keep_control) const {
  std::string text;
  for (const Token token : tokens)
    if (keep_control || !is_control(token)) text += bytes(token);
  const Vocabulary& vocabulary = pipeline_->vocabulary();
  const bool prefixed = vocabulary.alphabet == Alphabet::Characters &&
                        vocabulary.space_prefix != SpacePrefix::Never && text.starts_with(' ');
  return to_valid_utf8(std::string_view(text).substr(prefixed ? 1 : 0));
}

std::string_view Tokenizer::bytes(Token token) const { return pipeline_->piece(token).bytes; }

bool Tokenizer::is_control(Token token) const { return pipeline_->piece(token).control; }

const std::vector<Token>& Tokenizer::end_tokens() const {
  return pipeline_->vocabulary().end_tokens;
}

bool Tokenizer::ends_generation(Token token) const {
  return std::binary_search(end_tokens().begin(), end_tokens().end(), token);
}

const std::vector<Token>& Tokenizer::suppressed_tokens() const {
  return pipeline_->vocabulary().suppressed;
}

std::optional<InfillTokens> Tokenizer::infill() const { return pipeline_->vocabulary().infill; }

int Tokenizer::size() const { return static_cast<int>(pipeline_->vocabulary().tokens.size()); }

std::optional<Token> Tokenizer::bos() const { return pipeline_->vocabulary().bos; }

std::optional<Token> Tokenizer::eos() const { return pipeline_->vocabulary().eos; }

}  // namespace tessera
