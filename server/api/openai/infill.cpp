#include "server/api/openai/infill.h"

#include <string_view>

namespace tessera {
namespace {

struct Markers {
  std::string_view prefix, suffix, middle;
};

constexpr Markers kMarkers[] = {
    {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"},  // Qwen
    {"<fim_prefix>", "<fim_suffix>", "<fim_middle>"},        // StarCoder, Granite
    {"<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"},  // DeepSeek
};

constexpr std::string_view kSeparators[] = {"<|fim_pad|>", "<|file_sep|>", "<|repo_name|>",
                                            "<fim_pad>",   "<file_sep>",   "<|endoftext|>"};

std::optional<Token> find_token(const Tokenizer& tokenizer, std::string_view spelling) {
  const std::vector<Token> tokens = tokenizer.encode(spelling);
  if (tokens.empty() || tokenizer.bytes(tokens.back()) != spelling) return std::nullopt;
  return tokens.back();
}

}  // namespace

std::optional<Infill> Infill::of(const Tokenizer& tokenizer) {
  for (const Markers& markers : kMarkers) {
    const std::optional<Token> prefix = find_token(tokenizer, markers.prefix);
    const std::optional<Token> suffix = find_token(tokenizer, markers.suffix);
    const std::optional<Token> middle = find_token(tokenizer, markers.middle);
    if (!prefix || !suffix || !middle) continue;

    Infill infill;
    const std::vector<Token> added = tokenizer.encode("", {.add_special = true});
    if (!added.empty() && added.front() == tokenizer.bos()) infill.opening_ = {added.front()};
    infill.opening_.push_back(*prefix);
    infill.before_suffix_ = *suffix;
    infill.before_middle_ = *middle;
    infill.stop_tokens_ = {*prefix, *suffix, *middle};
    for (const std::string_view spelling : kSeparators)
      if (const auto token = find_token(tokenizer, spelling)) infill.stop_tokens_.push_back(*token);
    infill.repository_marker_ = find_token(tokenizer, "<|repo_name|>");
    infill.file_marker_ = find_token(tokenizer, "<|file_sep|>");
    return infill;
  }
  return std::nullopt;
}

std::vector<Token> Infill::prompt(std::span<const Token> prefix, std::span<const Token> suffix,
                                  std::span<const Token> other_files) const {
  std::vector<Token> tokens = opening_;
  tokens.insert(tokens.end() - 1, other_files.begin(), other_files.end());
  tokens.insert(tokens.end(), prefix.begin(), prefix.end());
  tokens.push_back(before_suffix_);
  tokens.insert(tokens.end(), suffix.begin(), suffix.end());
  tokens.push_back(before_middle_);
  return tokens;
}

}  // namespace tessera
