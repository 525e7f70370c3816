// A tokenizer from Hugging Face's files.
#include <openssl/evp.h>

#include "text/tokenizer/bpe.h"
#include "text/tokenizer/pre_tokenizers.h"
#include "text/tokenizer/readers.h"

namespace tessera {
namespace {

using namespace readers;

constexpr Token kMaxTokens = 1 << 22;

[[noreturn]] void refuse(std::string_view stage, const json& step) {
  const json& type = field(step, "type");
  const json& name = type.is_string() ? type : step;
  throw TokenizerError(fmt::format("unsupported {} in tokenizer.json: {:.100}", stage,
                                   name.is_structured() ? "one without a type" : name.dump()));
}

// A stage is null, one step, or a sequence of steps listed under `key`.
std::vector<const json*> steps(const json& stage, std::string_view key) {
  if (stage.is_null()) return {};
  if (field(stage, "type") != "Sequence") return {&stage};
  std::vector<const json*> list;
  for (const json& step : field(stage, key)) list.push_back(&step);
  return list;
}

void place(Vocabulary& vocabulary, const json& id, const std::string& spelling) {
  if (!id.is_number_integer() || id < 0 || id >= kMaxTokens)
    throw TokenizerError(fmt::format("the tokenizer's token {:?} has no valid id", spelling));
  const auto index = id.get<size_t>();
  if (index >= vocabulary.tokens.size()) vocabulary.tokens.resize(index + 1);
  vocabulary.tokens[index] = spelling;
}

// `name` is a spelling, or an object with it as its content.
std::optional<Token> find_token(const Vocabulary& vocabulary, const json& name) {
  const auto* spelling =
      (name.is_object() ? field(name, "content") : name).get_ptr<const std::string*>();
  if (spelling == nullptr || spelling->empty()) return std::nullopt;
  const auto entry = std::ranges::find(vocabulary.tokens, *spelling);
  if (entry == vocabulary.tokens.end()) return std::nullopt;
  return static_cast<Token>(entry - vocabulary.tokens.begin());
}

void place_all(const json& model, Vocabulary& vocabulary) {
  const json& vocab = field(model, "vocab");
  if (!vocab.is_object()) throw TokenizerError("the tokenizer's 'vocab' is missing");
  for (const auto& [spelling, id] : vocab.get_ref<const json::object_t&>())
    place(vocabulary, id, spelling);
  vocabulary.unknown = find_token(vocabulary, field(model, "unk_token"));
}

void read_word_piece(const json& model, Vocabulary& vocabulary) {
  begin_word_piece(vocabulary);
  place_all(model, vocabulary);
  vocabulary.longest_word = std::clamp(require<int>(model, "max_input_chars_per_word"), 0, 1000);
  const auto prefix = require<std::string>(model, "continuing_subword_prefix");
  if (prefix.empty()) refuse("continuing_subword_prefix", json(prefix));
  for (std::string& spelling : vocabulary.tokens) {
    if (spelling.starts_with(prefix))
      spelling.erase(0, prefix.size());
    else if (!spelling.empty())
      spelling.insert(0, kSpaceMark);
  }
}

void read_unigram(const json& model, Vocabulary& vocabulary) {
  vocabulary.algorithm = Algorithm::Unigram;
  if (flag(model, "byte_fallback")) refuse("Unigram option", json("byte_fallback"));
  for (const json& entry : field(model, "vocab")) {
    if (!entry.is_array() || entry.size() != 2 || !entry[0].is_string() || !entry[1].is_number())
      throw TokenizerError("the tokenizer's 'vocab' must hold pairs of a token and a score");
    vocabulary.tokens.push_back(entry[0].get<std::string>());
    vocabulary.scores.push_back(static_cast<float>(std::clamp(entry[1].get<double>(), -1e9, 1e9)));
  }
  vocabulary.unknown = read<Token>(model, "unk_id");
}

// Early files do not name their model.
std::string model_type(const json& model) {
  if (const auto type = read<std::string>(model, "type")) return *type;
  if (field(model, "vocab").is_array()) return "Unigram";
  return model.contains("max_input_chars_per_word") ? "WordPiece" : "BPE";
}

void read_model(const json& model, Vocabulary& vocabulary) {
  const std::string type = model_type(model);
  if (type == "WordPiece") return read_word_piece(model, vocabulary);
  if (type == "Unigram") return read_unigram(model, vocabulary);
  if (type != "BPE") throw TokenizerError(fmt::format("unsupported tokenizer model {:?}", type));
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"})
    if (!read<std::string>(model, key).value_or("").empty()) refuse(key, field(model, key));
  if (read<float>(model, "dropout").value_or(0) != 0) refuse("dropout", field(model, "dropout"));

  place_all(model, vocabulary);
  vocabulary.merges = read_merges(field(model, "merges"));
  vocabulary.ignore_merges = flag(model, "ignore_merges");
  vocabulary.byte_fallback = flag(model, "byte_fallback");
  vocabulary.fuse_unknown = flag(model, "fuse_unk");
}

void add_token(Vocabulary& vocabulary, const json& id, const json& token) {
  place(vocabulary, id, require<std::string>(token, "content"));
  const bool special = flag(token, "special");
  vocabulary.added.push_back({.id = id.get<Token>(),
                              .control = special,
                              .lstrip = flag(token, "lstrip"),
                              .rstrip = flag(token, "rstrip"),
                              .single_word = flag(token, "single_word"),
                              .normalized = flag(token, "normalized", !special)});
}

// As in transformers, tokenizer_config.json may add tokens that tokenizer.json lacks.
void read_added_tokens(const json& tokenizer, const json& config, Vocabulary& vocabulary) {
  for (const json& token : field(tokenizer, "added_tokens"))
    add_token(vocabulary, field(token, "id"), token);
  const json& more = field(config, "added_tokens_decoder");
  if (!more.is_object()) return;
  for (const auto& [key, token] : more.get_ref<const json::object_t&>()) {
    const json id = json::parse(key, nullptr, false);
    const bool known = id.is_number_unsigned() && id < vocabulary.tokens.size() &&
                       !vocabulary.tokens[id.get<size_t>()].empty();
    if (!known) add_token(vocabulary, id, token);
  }
}

std::string from_base64(const std::string& text) {
  std::string bytes(text.size(), '\0');
  const int size =
      EVP_DecodeBlock(reinterpret_cast<uint8_t*>(bytes.data()),
                      reinterpret_cast<const uint8_t*>(text.data()), static_cast<int>(text.size()));
  if (size < 0) throw TokenizerError("the tokenizer's charsmap is not base64");
  bytes.resize(size);  // Padding leaves NULs, which do no harm after a charsmap.
  return bytes;
}

// The steps of BERT and of SentencePiece. False for any other.
bool read_normalization(const json& step, Normalization& rules) {
  const json& type = field(step, "type");
  if (type == "BertNormalizer") {
    rules.drop_controls = flag(step, "clean_text", true);
    rules.isolate_ideographs = flag(step, "handle_chinese_chars", true);
    rules.lowercase = flag(step, "lowercase", true);
    rules.strip_accents = flag(step, "strip_accents", rules.lowercase);
  } else if (type == "Precompiled") {
    rules.charsmap = from_base64(read<std::string>(step, "precompiled_charsmap").value_or(""));
  } else if (type == "Lowercase") {
    rules.lowercase = true;
  } else if (type == "Strip") {
    rules.strip_left = flag(step, "strip_left");
    rules.strip_right = flag(step, "strip_right");
  } else if (type == "Replace" && field(field(step, "pattern"), "Regex") == " {2,}" &&
             (field(step, "content") == " " || read<std::string>(step, "content") == kSpaceMark)) {
    rules.collapse_spaces = true;
  } else {
    return false;
  }
  return true;
}

// Returns whether it marks spaces.
bool read_normalizer(const json& normalizer, Vocabulary& vocabulary) {
  bool marks_spaces = false;
  for (const json* step : steps(normalizer, "normalizers")) {
    const json& type = field(*step, "type");
    if (type == "NFC") {
      vocabulary.nfc = true;
    } else if (type == "Prepend" && read<std::string>(*step, "prepend") == kSpaceMark) {
      vocabulary.space_prefix = SpacePrefix::Always;
    } else if (type == "Replace" && field(field(*step, "pattern"), "String") == " " &&
               read<std::string>(*step, "content") == kSpaceMark) {
      marks_spaces = true;
    } else if (vocabulary.algorithm == Algorithm::Bpe ||
               !read_normalization(*step, vocabulary.normalization)) {
      refuse("normalizer", *step);
    }
  }
  if (vocabulary.space_prefix == SpacePrefix::Always && !marks_spaces)
    refuse("normalizer", normalizer);
  return marks_spaces;
}

void read_metaspace(const json& step, Vocabulary& vocabulary) {
  const std::string scheme =
      read<std::string>(step, "prepend_scheme")
          .value_or(flag(step, "add_prefix_space", true) ? "always" : "never");
  if (scheme != "never" && vocabulary.space_prefix == SpacePrefix::Never)
    vocabulary.space_prefix =
        scheme == "first" ? SpacePrefix::FirstIfMissing : SpacePrefix::IfMissing;
  if (flag(step, "split", true)) vocabulary.splits.emplace_back(kMarkedWords);
}

// Returns the alphabet that its last step converts to, if any.
std::optional<Alphabet> read_pre_tokenizer(const json& pre_tokenizer, bool spaces_are_marked,
                                           Vocabulary& vocabulary) {
  if (vocabulary.algorithm == Algorithm::WordPiece) {
    if (field(pre_tokenizer, "type") != "BertPreTokenizer") refuse("pre-tokenizer", pre_tokenizer);
    return Alphabet::Characters;
  }
  std::optional<Alphabet> alphabet;
  for (const json* step : steps(pre_tokenizer, "pretokenizers")) {
    const json& type = field(*step, "type");
    const json& regex = field(field(*step, "pattern"), "Regex");
    const bool first = vocabulary.splits.empty();
    if (alphabet) refuse("pre-tokenizer", *step);
    // Gemma's splits at spaces, of which its normalizer has left none.
    if (type == "Split" && spaces_are_marked && field(field(*step, "pattern"), "String") == " " &&
        !flag(*step, "invert"))
      continue;
    if (type == "Split" && regex.is_string() && field(*step, "behavior") == "Isolated") {
      vocabulary.splits.push_back(regex.get<std::string>());
    } else if (type == "WhitespaceSplit" && vocabulary.algorithm == Algorithm::Unigram) {
      split_at_white_space(vocabulary.normalization);
    } else if (type == "Digits") {
      vocabulary.splits.emplace_back(flag(*step, "individual_digits") ? R"(\p{N})" : R"(\p{N}+)");
    } else if (type == "ByteLevel" && (first || !flag(*step, "add_prefix_space"))) {
      if (flag(*step, "add_prefix_space")) vocabulary.space_prefix = SpacePrefix::IfMissing;
      if (flag(*step, "use_regex", true)) vocabulary.splits.emplace_back(kGpt2Words);
      alphabet = Alphabet::Bytes;
    } else if (type == "Metaspace" && first &&
               read<std::string>(*step, "replacement") == kSpaceMark) {
      read_metaspace(*step, vocabulary);
      alphabet = Alphabet::Characters;
    } else {
      refuse("pre-tokenizer", *step);
    }
  }
  return alphabet;
}

// Two EOS tokens in a row divide RoBERTa's pairs.
int count_separators(const json& pair) {
  const auto is_text = [](const json& part) { return part.contains("Sequence"); };
  const auto first = std::find_if(pair.begin(), pair.end(), is_text);
  if (first == pair.end()) return 1;
  const auto second = std::find_if(std::next(first), pair.end(), is_text);
  return static_cast<int>(std::distance(first, second)) - 1;
}

void read_encoder_processor(const json& step, Vocabulary& vocabulary) {
  const auto token = [&](std::string_view key) {
    const json& named = field(step, key);  // A spelling and an id.
    const auto id =
        named.is_array() && !named.empty() ? find_token(vocabulary, named[0]) : std::nullopt;
    if (!id) refuse("post-processor", step);
    return id;
  };
  vocabulary.bos = token("cls");
  vocabulary.eos = token("sep");
  vocabulary.add_bos = vocabulary.add_eos = true;
  vocabulary.pair_separators = field(step, "type") == "RobertaProcessing" ? 2 : 1;
}

void read_post_processor(const json& post_processor, Vocabulary& vocabulary) {
  for (const json* step : steps(post_processor, "processors")) {
    const json& type = field(*step, "type");
    if (type == "ByteLevel") continue;  // It only adjusts offsets.
    if (type == "BertProcessing" || type == "RobertaProcessing") {
      read_encoder_processor(*step, vocabulary);
      continue;
    }
    if (type != "TemplateProcessing") refuse("post-processor", *step);
    if (const json& pair = field(*step, "pair"); pair.is_array())
      vocabulary.pair_separators = count_separators(pair);
    bool after_text = false;
    for (const json& part : field(*step, "single")) {
      if (part.contains("Sequence")) {
        after_text = true;
        continue;
      }
      const auto token = find_token(vocabulary, field(field(part, "SpecialToken"), "id"));
      bool& add = after_text ? vocabulary.add_eos : vocabulary.add_bos;
      if (add || !token) refuse("post-processor", *step);
      add = true;
      (after_text ? vocabulary.eos : vocabulary.bos) = token;
    }
  }
}

}  // namespace

Vocabulary vocabulary_from_hugging_face(const json& tokenizer, const json& tokenizer_config,
                                        const json& generation_config, const json& config) {
  Vocabulary vocabulary;
  read_model(field(tokenizer, "model"), vocabulary);
  read_added_tokens(tokenizer, tokenizer_config, vocabulary);
  if (!vocabulary.scores.empty()) vocabulary.scores.resize(vocabulary.tokens.size());

  const bool marks_spaces = read_normalizer(field(tokenizer, "normalizer"), vocabulary);
  const auto alphabet =
      read_pre_tokenizer(field(tokenizer, "pre_tokenizer"), marks_spaces, vocabulary);
  const bool needs_characters = marks_spaces || vocabulary.algorithm == Algorithm::Unigram;
  if (alphabet ? needs_characters && alphabet == Alphabet::Bytes : !marks_spaces)
    refuse("pre-tokenizer", field(tokenizer, "pre_tokenizer"));
  vocabulary.alphabet = alphabet.value_or(Alphabet::Characters);

  vocabulary.bos = find_token(vocabulary, field(tokenizer_config, "bos_token"));
  vocabulary.eos = find_token(vocabulary, field(tokenizer_config, "eos_token"));
  read_post_processor(field(tokenizer, "post_processor"), vocabulary);
  const bool gemma = read<std::string>(config, "model_type").value_or("").starts_with("gemma4");
  vocabulary.add_bos = gemma || flag(tokenizer_config, "add_bos_token", vocabulary.add_bos);
  vocabulary.add_bos_to_chats = gemma;  // transformers leaves it to the template.
  vocabulary.add_eos = flag(tokenizer_config, "add_eos_token", vocabulary.add_eos);

  vocabulary.suppressed = read_ids(generation_config, "suppress_tokens");

  const auto known = [&](Token id) { return id >= 0 && id < std::ssize(vocabulary.tokens); };
  for (const json* source : {&generation_config, &config, &field(config, "text_config")}) {
    for (const Token id : read_ids(*source, "bos_token_id"))
      if (!vocabulary.bos && known(id)) vocabulary.bos = id;
    for (const Token id : read_ids(*source, "eos_token_id")) {
      if (!vocabulary.eos && known(id)) vocabulary.eos = id;
      vocabulary.end_tokens.push_back(id);
    }
  }
  return vocabulary;
}

}  // namespace tessera
