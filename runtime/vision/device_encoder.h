// Encodes images on a thread and a Device of their own, so that no step waits for one, and keeps
// the most recent embeddings in host memory.
#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "kernels/device/sleeper.h"
#include "kvcache/tiers/job_queue.h"
#include "runtime/vision/host_arena.h"
#include "runtime/vision/image_embeddings.h"
#include "runtime/vision/image_encoder.h"

namespace tessera {

class DeviceEncoder final : public ImageEncoder {
 public:
  struct Options {
    int threads = 0;
    bool may_sleep = false;
    size_t cache_bytes = size_t{256} << 20;  // Or the largest image, if that is more.
    // Resized images that wait for the encoder. Any further ones are decoded again in their turn.
    size_t waiting_bytes = size_t{256} << 20;
  };

  // Loads the model.
  DeviceEncoder(std::unique_ptr<VisionModel> model, std::shared_ptr<Device> device,
                const Options& options);
  ~DeviceEncoder() override;

  void warm_up();  // Before the first open().
  const DeviceInfo& device() const { return device_->info(); }
  size_t cache_bytes() const { return cache_bytes_; }
  // A Sleeper for both this and the text model. It lives as long as this.
  Sleeper* sleep_with(Sleeper* text);

  const VisionShape& shape() const override { return model_->shape(); }
  ImageLayout layout(ImageSize size) const override { return model_->layout(size); }
  std::shared_ptr<ImageEmbeddings> open(const Digest& digest,
                                        std::function<Image()> decode) override;

 private:
  class Embeddings;
  class JointSleeper;

  struct Source {
    Digest digest{};
    int tokens = 0;
    std::function<Image()> decode;
    std::shared_ptr<const Patches> patches;  // Optional.
  };

  using Result = std::shared_ptr<EncodedImage>;

  std::optional<int> known_tokens(const Digest& digest);
  void remember_tokens(const Digest& digest, int tokens);
  std::shared_ptr<const Patches> track(Patches patches);
  Result request(Source& source);

  // On the worker.
  void run_job(const Source& source, const std::weak_ptr<EncodedImage>& wanted);
  void encode(const Patches& patches, EncodedImage& result);
  void download_levels(Tensor rows, const EncodedImage& result);
  Buffer allocate(size_t bytes);

  Options options_;
  std::shared_ptr<Device> device_;
  Sleeper* own_sleeper_;
  std::unique_ptr<Sleeper> sleeper_;
  std::unique_ptr<VisionModel> model_;
  size_t cache_bytes_;
  std::atomic<size_t> waiting_bytes_ = 0;

  std::mutex device_mutex_;  // Held for an encoding, which may outlast its request.
  HostArena arena_;
  Buffer level_;  // On the device: some rows of one level, on their way to the host.

  std::mutex mutex_;                // Guards the members down to the next blank line.
  std::map<Digest, int> known_;     // The tokens of images that have been decoded,
  std::deque<Digest> known_order_;  // the oldest first.
  std::map<Digest, std::weak_ptr<EncodedImage>> results_;
  std::list<Result> cached_;  // The least recently used first.

  JobQueue worker_{1};  // Last, as it uses all the rest.
};

}  // namespace tessera
