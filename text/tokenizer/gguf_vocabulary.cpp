// A tokenizer from GGUF's metadata.
#include "text/tokenizer/pre_tokenizers.h"
#include "text/tokenizer/readers.h"

namespace tessera {
namespace {

using namespace readers;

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

// llama.cpp takes a file that does not say for an uncased model's.
void read_gguf_word_piece(const json& metadata, Vocabulary& vocabulary) {
  begin_word_piece(vocabulary);
  const bool lowercase = flag(metadata, "tokenizer.ggml.normalizer.lowercase", true);
  vocabulary.normalization = {
      .drop_controls = true,
      .isolate_ideographs = true,
      .strip_accents = flag(metadata, "tokenizer.ggml.normalizer.strip_accents", lowercase),
      .lowercase = lowercase};
  vocabulary.unknown = read<Token>(metadata, "tokenizer.ggml.unknown_token_id").value_or(100);
  vocabulary.bos = read<Token>(metadata, "tokenizer.ggml.cls_token_id").value_or(101);
  vocabulary.eos = 102;
}

void read_gguf_unigram(const json& metadata, Vocabulary& vocabulary) {
  vocabulary.algorithm = Algorithm::Unigram;
  vocabulary.alphabet = Alphabet::Characters;
  vocabulary.scores = require<std::vector<float>>(metadata, "tokenizer.ggml.scores");
  vocabulary.unknown = read<Token>(metadata, "tokenizer.ggml.unknown_token_id").value_or(3);
  vocabulary.splits = {kMarkedWords};
  if (flag(metadata, "tokenizer.ggml.add_space_prefix", true))
    vocabulary.space_prefix = SpacePrefix::IfMissing;
  Normalization& rules = vocabulary.normalization;
  if (flag(metadata, "tokenizer.ggml.remove_extra_whitespaces")) split_at_white_space(rules);
  if (const auto bytes = read<std::vector<int>>(metadata, "tokenizer.ggml.precompiled_charsmap"))
    rules.charsmap.assign(bytes->begin(), bytes->end());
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
  } else if (model == "bert") {
    read_gguf_word_piece(metadata, vocabulary);
  } else if (model == "t5") {
    read_gguf_unigram(metadata, vocabulary);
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
  // An encoder needs both, and RoBERTa two separators, though early files do not say so.
  if (field(metadata, "general.architecture") == "bert") {
    vocabulary.add_bos = vocabulary.add_eos = true;
    if (id("seperator")) vocabulary.eos = id("seperator");
    vocabulary.pair_separators = model == "bert" ? 1 : 2;
  }
  return vocabulary;
}

}  // namespace tessera
