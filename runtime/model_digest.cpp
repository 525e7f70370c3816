#include "runtime/model_digest.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "kernels/device/host.h"
#include "kernels/device/thread_pool.h"
#include "kvcache/tiers/block_copier.h"

namespace tessera {
namespace {

Digest files_digest(const ModelFiles& files) {
  const std::vector<StoredTensor>& tensors = files.originals();
  std::vector<Checksum> checksums(tensors.size());
  cpu::ThreadPool(cpu::Host().cores()).run(static_cast<int>(tensors.size()), [&](int i, int) {
    checksums[i].add(bytes_of(std::span(tensors[i].data, tensors[i].bytes)));
  });
  files.require_unchanged();
  std::string text =
      files.metadata().dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  for (size_t i = 0; i < tensors.size(); ++i)
    text += fmt::format("\n{} {} {} {}", tensors[i].name, traits_of(tensors[i].type).name,
                        tensors[i].shape, checksums[i].finish());
  return sha256({bytes_of(text)});
}

}  // namespace

Digest model_digest(const ModelFiles& files, const RunnerOptions& options,
                    const LoadedModel& loaded) {
  const RunnerLimits& limits = loaded.runner->limits();
  std::string settings = fmt::format(
      "{} {} {} {} {} {} {} {} {}", traits_of(options.key_type).name,
      traits_of(options.value_type).name, options.quantise ? traits_of(*options.quantise).name : "",
      options.rope.type, options.rope.factor, options.rope.original_context,
      limits.prompts_reuse_replies, limits.drafting.neural, loaded.runner->copier()->layout());
  for (const DeviceInfo& device : loaded.devices)
    settings += fmt::format("\n{} {}", device.description, device.kernels);
  const VisionOptions& vision = options.vision;
  if (vision.files != nullptr)
    settings +=
        fmt::format("\n{} {} {} {}", vision.tokens.min, vision.tokens.max, loaded.images_on_cpu,
                    vision.files != &files ? files_digest(*vision.files) : Digest{});
  const ModelFiles* drafter = options.speculation.files.get();
  return sha256(
      {bytes_of(files_digest(files)),
       bytes_of(drafter != nullptr ? files_digest(*drafter) : Digest{}), bytes_of(settings),
       bytes_of(Checksum().add(bytes_of(MappedFile("/proc/self/exe").bytes())).finish())});
}

}  // namespace tessera
