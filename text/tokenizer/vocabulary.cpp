#include "text/tokenizer/vocabulary.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "text/tokenizer/bpe.h"
#include "text/tokenizer/pre_tokenizers.h"

namespace tessera {
namespace {

using nlohmann::json;

constexpr Token kMaxTokens = 1 << 22;

// Null if it is absent.
const json& field(const json& object, std::string_view key) {
  static const json absent;
  const auto entry = object.find(key);
  return entry == object.end() ? absent : *entry;
}

// The JSON library would cast any number. GGUF files write -1 as an unsigned one.
bool fits_an_int(const json& value) {
  if (!value.is_number()) return true;
  const auto number = value.get<double>();
  return number >= INT32_MIN && number <= UINT32_MAX && number == std::floor(number);
}

template <class T>
std::optional<T> read(const json& object, std::string_view key) {
  const json& value = field(object, key);
  constexpr bool kIntegers = std::is_same_v<T, int> || std::is_same_v<T, std::vector<int>>;
  if (kIntegers && !std::ranges::all_of(value, fits_an_int))  // A scalar is a range of one.
    throw TokenizerError(fmt::format("the tokenizer's '{}' must hold 32-bit integers", key));
  try {
    return value.is_null() ? std::nullopt : std::optional(value.get<T>());
  } catch (const json::type_error&) {
    throw TokenizerError(fmt::format("the tokenizer's '{}' has the wrong type", key));
  }
}

template <class T>
T require(const json& object, std::string_view key) {
  if (auto value = read<T>(object, key)) return std::move(*value);
  throw TokenizerError(fmt::format("the tokenizer's '{}' is missing", key));
}

bool flag(const json& object, std::string_view key, bool otherwise = false) {
  return read<bool>(object, key).value_or(otherwise);
}

std::vector<std::pair<std::string, std::string>> read_merges(const json& list) {
  if (!list.is_array()) throw TokenizerError("the tokenizer's merges are missing");
  std::vector<std::pair<std::string, std::string>> merges;
  merges.reserve(list.size());
  for (const json& merge : list) {
    const auto* line = merge.get_ptr<const std::string*>();
    if (const size_t space = line != nullptr ? line->find(' ', 1) : std::string::npos;
        space != std::string::npos) {
      merges.emplace_back(line->substr(0, space), line->substr(space + 1));
    } else if (merge.is_array() && merge.size() == 2 && merge[0].is_string() &&
               merge[1].is_string()) {
      merges.emplace_back(merge[0].get<std::string>(), merge[1].get<std::string>());
    } else {
      throw TokenizerError(fmt::format("the tokenizer's merge {} is not a pair", merges.size()));
    }
  }
  return merges;
}

// GGUF.

// The first files of Llama 3 and of Qwen are older than the key.
std::string pre_tokenizer_name(const json& metadata) {
  std::string name = read<std::string>(metadata, "tokenizer.ggml.pre").value_or("default");
  if (name != "default") return name;
  const json& tokens = field(metadata, "tokenizer.ggml.tokens");
  if (std::ranges::count(tokens, json("<|begin_of_text|>")) > 0) return "llama-bpe";
  const auto architecture = read<std::string>(metadata, "general.architecture");
  return architecture.value_or("").starts_with("qwen2") ? "qwen2" : name;
}

void read_gguf_byte_level(const json& metadata, Vocabulary& vocabulary) {
  const std::string name = pre_tokenizer_name(metadata);
  const auto* rules = std::ranges::find_if(kPreTokenizers, [&](const PreTokenizer& candidate) {
    return !name.empty() && std::ranges::count(candidate.names, name) > 0;
  });
  if (rules == std::end(kPreTokenizers))
    throw TokenizerError(fmt::format("unsupported pre-tokenizer {:?}", name));
  for (const std::string_view pattern : rules->splits)
    if (!pattern.empty()) vocabulary.splits.emplace_back(pattern);
  vocabulary.nfc = rules->nfc;
  vocabulary.ignore_merges = rules->ignore_merges;
  vocabulary.add_bos = rules->add_bos;
  vocabulary.merges = read_merges(field(metadata, "tokenizer.ggml.merges"));
  if (flag(metadata, "tokenizer.ggml.add_space_prefix"))
    vocabulary.space_prefix = SpacePrefix::IfMissing;
}

void read_gguf_sentence_piece(const json& metadata, Vocabulary& vocabulary) {
  vocabulary.alphabet = Alphabet::Characters;
  vocabulary.scores = require<std::vector<float>>(metadata, "tokenizer.ggml.scores");
  vocabulary.byte_fallback = vocabulary.fuse_unknown = vocabulary.add_bos = true;
  vocabulary.unknown = read<Token>(metadata, "tokenizer.ggml.unknown_token_id").value_or(0);
  vocabulary.bos = 1;  // SentencePiece's defaults.
  vocabulary.eos = 2;
  if (flag(metadata, "tokenizer.ggml.add_space_prefix", true))
    vocabulary.space_prefix = SpacePrefix::Always;
}

// Merges by rank over SentencePiece's alphabet. Only newlines divide the text.
void read_gguf_gemma(const json& metadata, Vocabulary& vocabulary) {
  vocabulary.alphabet = Alphabet::Characters;
  vocabulary.merges = read_merges(field(metadata, "tokenizer.ggml.merges"));
  vocabulary.splits = {R"(\n+)"};
  vocabulary.byte_fallback = vocabulary.whole_newlines = true;
}

void read_gguf_token_types(const json& metadata, Vocabulary& vocabulary) {
  constexpr int kUnknown = 2, kControl = 3, kUserDefined = 4, kUnused = 5;
  const auto types = read<std::vector<int>>(metadata, "tokenizer.ggml.token_type");
  if (!types) return;
  if (types->size() != vocabulary.tokens.size())
    throw TokenizerError(fmt::format("the tokenizer has {} token types for {} tokens",
                                     types->size(), vocabulary.tokens.size()));
  for (Token id = 0; id < std::ssize(*types); ++id) {
    const int type = (*types)[id];
    if (type == kUnused) vocabulary.tokens[id].clear();
    if (type == kUnknown || type == kControl || type == kUserDefined)
      vocabulary.added.push_back({.id = id, .control = type != kUserDefined});
  }
}

// tokenizer.json.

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

void read_model(const json& model, Vocabulary& vocabulary) {
  const std::string type = read<std::string>(model, "type").value_or("BPE");
  if (type != "BPE") throw TokenizerError(fmt::format("unsupported tokenizer model {:?}", type));
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"})
    if (!read<std::string>(model, key).value_or("").empty()) refuse(key, field(model, key));
  if (read<float>(model, "dropout").value_or(0) != 0) refuse("dropout", field(model, "dropout"));

  const json& vocab = field(model, "vocab");
  if (!vocab.is_object()) throw TokenizerError("the tokenizer's 'vocab' is missing");
  for (const auto& [spelling, id] : vocab.get_ref<const json::object_t&>())
    place(vocabulary, id, spelling);
  vocabulary.merges = read_merges(field(model, "merges"));
  vocabulary.ignore_merges = flag(model, "ignore_merges");
  vocabulary.byte_fallback = flag(model, "byte_fallback");
  vocabulary.fuse_unknown = flag(model, "fuse_unk");
  vocabulary.unknown = find_token(vocabulary, field(model, "unk_token"));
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
    } else {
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
  if (flag(step, "split", true)) vocabulary.splits.push_back(fmt::format("{0}[^{0}]*", kSpaceMark));
}

// Returns the alphabet that its last step converts to, if any.
std::optional<Alphabet> read_pre_tokenizer(const json& pre_tokenizer, bool spaces_are_marked,
                                           Vocabulary& vocabulary) {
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

void read_post_processor(const json& post_processor, Vocabulary& vocabulary) {
  for (const json* step : steps(post_processor, "processors")) {
    if (field(*step, "type") == "ByteLevel") continue;  // It only adjusts offsets.
    if (field(*step, "type") != "TemplateProcessing") refuse("post-processor", *step);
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

// The field is one id or a list of them.
std::vector<Token> read_ids(const json& config, std::string_view key) {
  if (field(config, key).is_number()) return {require<Token>(config, key)};
  return read<std::vector<Token>>(config, key).value_or(std::vector<Token>());
}

}  // namespace

Vocabulary vocabulary_from_gguf(const json& metadata) {
  Vocabulary vocabulary;
  const auto model = require<std::string>(metadata, "tokenizer.ggml.model");
  // Ollama's files call Gemma 4's tokenizer "llama", and give it scores that are only the ids.
  const bool gemma =
      model == "gemma4" || (model == "llama" && field(metadata, "tokenizer.ggml.pre") == "gemma4");
  if (gemma) {
    read_gguf_gemma(metadata, vocabulary);
  } else if (model == "gpt2") {
    read_gguf_byte_level(metadata, vocabulary);
  } else if (model == "llama") {
    read_gguf_sentence_piece(metadata, vocabulary);
  } else {
    throw TokenizerError(fmt::format("unsupported tokenizer model {:?}", model));
  }
  vocabulary.tokens = require<std::vector<std::string>>(metadata, "tokenizer.ggml.tokens");
  read_gguf_token_types(metadata, vocabulary);

  // Some files write -1 for a token that the model does not have.
  const auto id = [&](std::string_view name) {
    const auto token = read<Token>(metadata, fmt::format("tokenizer.ggml.{}_token_id", name));
    return token == -1 ? std::nullopt : token;
  };
  // Some converters copy a BOS that the vocabulary lacks. llama.cpp ignores it too.
  if (const auto bos = id("bos"); bos && *bos >= 0 && *bos < std::ssize(vocabulary.tokens))
    vocabulary.bos = bos;
  if (id("eos")) vocabulary.eos = id("eos");
  for (const char* name : {"eot", "eom"})
    if (const auto token = id(name)) vocabulary.end_tokens.push_back(*token);
  if (const auto prefix = id("fim_pre"), suffix = id("fim_suf"), middle = id("fim_mid");
      prefix && suffix && middle)
    vocabulary.infill = {*prefix, *suffix, *middle};
  vocabulary.suppressed = read_ids(metadata, "tokenizer.ggml.suppress_tokens");
  // Gemma 4 writes nonsense without BOS, though its early files say to leave it out.
  vocabulary.add_bos = gemma || flag(metadata, "tokenizer.ggml.add_bos_token", vocabulary.add_bos);
  // llama.cpp adds it, so some exporters take it out of the template.
  vocabulary.add_bos_to_chats = vocabulary.add_bos;
  vocabulary.add_eos = flag(metadata, "tokenizer.ggml.add_eos_token");
  return vocabulary;
}

Vocabulary vocabulary_from_hugging_face(const json& tokenizer, const json& tokenizer_config,
                                        const json& generation_config, const json& config) {
  Vocabulary vocabulary;
  read_model(field(tokenizer, "model"), vocabulary);
  read_added_tokens(tokenizer, tokenizer_config, vocabulary);

  const bool marks_spaces = read_normalizer(field(tokenizer, "normalizer"), vocabulary);
  const auto alphabet =
      read_pre_tokenizer(field(tokenizer, "pre_tokenizer"), marks_spaces, vocabulary);
  if (marks_spaces ? alphabet == Alphabet::Bytes : !alphabet)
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
