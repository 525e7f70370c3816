#include "cli/drafter_files.h"

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <string>

#include "cli/model.h"
#include "models/drafters/kind.h"
#include "text/streaming.h"
#include "weights/file.h"

namespace tessera::cli {
namespace {

// As in llama.cpp: related models differ in their first few tokens, and in their last.
constexpr Token kFirstComparedToken = 5;
constexpr int kMaxSizeDifference = 128;

constexpr const char* kFamiliesWithHeads[] = {"deepseek4", "gemma4", "qwen35", "qwen35moe",
                                              "qwen4exp"};
constexpr const char* kHeadInputs[] = {".nextn.eh_proj.weight", "mtp.fc.weight",
                                       "mtp.fc_hidden.weight", "mtp.0.h_proj.weight"};

bool has_vocabulary(const ModelFiles& files) {
  if (files.format() != FileFormat::kGguf) return files.side_text("tokenizer.json").has_value();
  const auto tokens = files.metadata().find("tokenizer.ggml.tokens");
  return tokens != files.metadata().end() && !tokens->empty();
}

// GGUF pads a vocabulary to the size of the embedding, and tokenizer.json does not.
int size_without_padding(const Tokenizer& tokenizer) {
  int size = tokenizer.size();
  while (size > 0 && tokenizer.bytes(size - 1).empty()) --size;
  return size;
}

// Empty if the two agree.
std::string difference(const Tokenizer& drafter, const Tokenizer& model) {
  const int size = size_without_padding(drafter), models_size = size_without_padding(model);
  if (std::abs(size - models_size) > kMaxSizeDifference)
    return fmt::format("it has {} tokens, and the model's has {}", size, models_size);
  for (Token token = kFirstComparedToken; token < std::min(size, models_size); ++token)
    if (drafter.bytes(token) != model.bytes(token))
      return fmt::format("its token {} is {}, and the model's is {}", token,
                         quote(to_valid_utf8(drafter.bytes(token))),
                         quote(to_valid_utf8(model.bytes(token))));
  if (drafter.encode("", {.add_special = true}) != model.encode("", {.add_special = true}))
    return "it adds another BOS or EOS token to a text";
  return {};
}

}  // namespace

bool takes_mtp_head(const ModelFiles& model) {
  const auto name = model.metadata().find("general.architecture");
  return name != model.metadata().end() &&
         std::ranges::any_of(kFamiliesWithHeads, [&](const char* own) { return *name == own; });
}

bool holds_mtp_head(const ModelFiles& files) {
  return std::ranges::any_of(files.tensors(), [](const StoredTensor& tensor) {
    return std::ranges::any_of(kHeadInputs,
                               [&](const char* end) { return tensor.name.ends_with(end); });
  });
}

void check_drafter(const ModelFiles& drafter, const ModelFiles& model) try {
  const bool declared = declared_kind(drafter).has_value();
  if (!has_vocabulary(drafter) && (declared || holds_mtp_head(drafter))) return;
  const std::string fault = difference(read_tokenizer(drafter), read_tokenizer(model));
  if (!fault.empty())
    refuse(drafter.path(), "a drafter needs the model's tokenizer, but {}", fault);
} catch (const NotDownloaded&) {
  return;
}

}  // namespace tessera::cli
