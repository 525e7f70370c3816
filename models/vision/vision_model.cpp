// Which encoder some files hold, and which text models it serves.
#include "models/vision/vision_model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>

#include "models/vision/tower.h"

namespace tessera {
namespace {

struct Kind {
  std::string_view projector;  // GGUF's name for it.
  // How the architectures of its text models begin, in either format.
  std::vector<std::string_view> architectures;
  std::string_view landmark;  // How one of its tensors' names ends in a folder.
  std::unique_ptr<VisionModel> (*read)(vision::Reader&);
};

const std::vector<Kind>& kinds() {
  constexpr std::string_view kSiglip = "embeddings.patch_embedding.weight";
  static const std::vector<Kind> all = {
      {"gemma3", {"gemma3"}, kSiglip, vision::read_gemma3},
      {"gemma4uv", {"gemma4"}, "patch_dense.weight", vision::read_gemma4_unified},
      {"gemma4v", {"gemma4"}, "patch_embedder.input_proj.weight", vision::read_gemma4},
      {"idefics3", {"idefics3", "smolvlm", "llama"}, kSiglip, vision::read_smolvlm},
      {"qwen3vl_merger",
       {"qwen3vl", "qwen3_vl", "qwen35", "qwen3_5", "qwen4"},
       "patch_embed.proj.weight",
       vision::read_qwen},
  };
  return all;
}

std::string text_of(const ModelFiles& files, const char* key) {
  const auto found = files.metadata().find(key);
  return found != files.metadata().end() && found->is_string() ? found->get<std::string>() : "";
}

// A file that also has an audio encoder names each of the two.
std::string projector_of(const ModelFiles& files) {
  const std::string own = text_of(files, "clip.vision.projector_type");
  return own.empty() ? text_of(files, "clip.projector_type") : own;
}

bool serves(const Kind& kind, std::string_view architecture) {
  return std::ranges::any_of(kind.architectures,
                             [&](auto start) { return architecture.starts_with(start); });
}

const Kind* find_kind(const ModelFiles& files) {
  const auto found = std::ranges::find_if(kinds(), [&](const Kind& kind) {
    if (files.format() == FileFormat::kGguf) return kind.projector == projector_of(files);
    return files.metadata().contains("vision_config") &&
           serves(kind, text_of(files, "model_type")) && vision::find_prefix(files, kind.landmark);
  });
  return found == kinds().end() ? nullptr : &*found;
}

}  // namespace

bool has_vision_model(const ModelFiles& files) { return find_kind(files) != nullptr; }

std::unique_ptr<VisionModel> read_vision_model(const ModelFiles& vision, const ModelFiles& text,
                                               ImageTokenLimits limits) {
  const Kind* kind = find_kind(vision);
  if (kind == nullptr && projector_of(vision).empty())
    refuse(vision.path(), "this is not a projector (mmproj), and holds no known vision encoder");
  if (kind == nullptr)
    refuse(vision.path(), "the projector type {} is not supported; tessera runs {}",
           quote(projector_of(vision)),
           fmt::join(std::views::transform(kinds(), &Kind::projector), ", "));
  if (const Settings settings(text); !serves(*kind, settings.architecture()))
    refuse(vision.path(), "this {} projector does not fit {}, whose architecture is {}",
           kind->projector, text.path().string(), quote(settings.architecture()));
  vision::Reader reader(vision, text, vision::find_prefix(vision, kind->landmark).value_or(""),
                        limits);
  return kind->read(reader);
}

}  // namespace tessera
