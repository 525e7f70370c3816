#include "models/drafters/kind.h"

#include <cstring>
#include <nlohmann/json.hpp>
#include <string>

#include "weights/model_files.h"

namespace tessera {
namespace {

// GGUF's name for it, or those of config.json, as text.
std::string architecture(const nlohmann::json& metadata) {
  std::string names;
  for (const char* key :
       {"general.architecture", "architectures", "speculators_model_type", "model_type"})
    if (const auto found = metadata.find(key); found != metadata.end())
      names += found->dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  return names;
}

}  // namespace

const char* type_name(DrafterKind kind) {
  constexpr const char* kNames[] = {"draft-mtp", "draft-simple", "draft-dflash", "draft-dspark",
                                    "draft-eagle3"};
  return kNames[static_cast<size_t>(kind)];
}

std::optional<DrafterKind> declared_kind(const ModelFiles& files) {
  const nlohmann::json& metadata = files.metadata();
  const std::string name = architecture(metadata);
  const auto says = [&](const char* word) { return strcasestr(name.c_str(), word) != nullptr; };
  const auto lacks = [&](const char* kind) {
    refuse(files.path(),
           "this is {}, which is not supported; tessera drafts with an MTP head, DFlash, DSpark or "
           "EAGLE-3 in llama.cpp's GGUF or in safetensors, with a smaller model, or by lookup",
           kind);
  };
  if (says("dflash-draft")) lacks("a DFlash drafter in Lucebox's GGUF");
  if (says("gemma4_mtp")) lacks("a Gemma assistant in ik_llama.cpp's GGUF");
  if (metadata.contains("dflash.hyper_connection.count")) lacks("DeepSeek-V4's DSpark drafter");
  if (says("dspark")) return DrafterKind::kDSpark;
  if (says("dflash") || metadata.contains("dflash_config")) return DrafterKind::kDFlash;
  if (says("assistant")) return DrafterKind::kMtp;
  if (says("eagle3")) return DrafterKind::kEagle3;
  if (says("eagle") || metadata.contains("speculators_model_type"))
    lacks("another kind of drafter");
  if (metadata.contains("draft_vocab_size")) return DrafterKind::kEagle3;
  return std::nullopt;
}

}  // namespace tessera
