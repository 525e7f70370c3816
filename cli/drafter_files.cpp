#include "cli/drafter_files.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <nlohmann/json.hpp>
#include <string>

#include "cli/model.h"
#include "text/streaming.h"
#include "weights/file.h"

namespace tessera::cli {
namespace {

// As in llama.cpp: related models differ in their first few tokens, and in their last.
constexpr Token kFirstComparedToken = 5;
constexpr int kMaxSizeDifference = 128;

struct UnsupportedKind {
  const char* word;  // In the name of its architecture.
  const char* name;
};
constexpr UnsupportedKind kUnsupportedKinds[] = {{"dspark", "a DSpark drafter"},
                                                 {"dflash", "a DFlash or DSpark drafter"},
                                                 {"eagle", "an EAGLE drafter"},
                                                 {"assistant", "a Gemma assistant"},
                                                 {"gemma4_mtp", "a Gemma assistant"}};

// GGUF's name for it, or the list of classes in config.json, as text.
std::string architecture(const ModelFiles& files) {
  const nlohmann::json& metadata = files.metadata();
  const bool gguf = files.format() == FileFormat::kGguf;
  const auto found = metadata.find(gguf ? "general.architecture" : "architectures");
  if (found == metadata.end()) return {};
  return found->is_string() ? found->get<std::string>() : found->dump();
}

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
  const std::string name = architecture(model);
  return name == "qwen35" || name == "qwen35moe";
}

bool holds_mtp_head(const ModelFiles& files) {
  return std::ranges::any_of(files.tensors(), [](const StoredTensor& tensor) {
    return tensor.name.ends_with(".nextn.eh_proj.weight") || tensor.name.ends_with("mtp.fc.weight");
  });
}

void check_drafter(const ModelFiles& drafter, const ModelFiles& model) try {
  for (const auto& [word, name] : kUnsupportedKinds)
    if (strcasestr(architecture(drafter).c_str(), word) != nullptr)
      refuse(drafter.path(),
             "this is {}, which is not supported; tessera drafts with an MTP head of Qwen3.5 to "
             "3.8, with a smaller model that has the same tokenizer, or by lookup",
             name);
  if (!has_vocabulary(drafter) && holds_mtp_head(drafter)) return;
  const std::string fault = difference(read_tokenizer(drafter), read_tokenizer(model));
  if (!fault.empty())
    refuse(drafter.path(), "a drafter needs the model's tokenizer, but {}", fault);
} catch (const NotDownloaded&) {
  return;
}

}  // namespace tessera::cli
