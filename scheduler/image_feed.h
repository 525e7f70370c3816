// Has a running sequence's next images encoded a little before its prefill reaches them, and lets
// go of them once it has passed. So a prompt with many images holds only a few at a time.
#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/runner.h"

namespace tessera {

struct EncodedImage;

class ImageFeed {
 public:
  // For a sequence that has launched, or found in the cache, the tokens before `position`. Gives
  // the error, if an image could not be encoded.
  std::optional<std::string> poll(std::span<const PromptImage> images, int position,
                                  const RunnerLimits& limits);

  // How many of the `unscheduled` tokens from `position` on to prefill now, as of the last poll().
  int available(int position, int unscheduled, const RunnerLimits& limits) const;
  bool is_waiting() const { return ready_until_ != kAll; }

 private:
  static constexpr int kAll = std::numeric_limits<int>::max();

  std::vector<std::shared_ptr<const EncodedImage>> held_;
  int ready_until_ = kAll;
};

}  // namespace tessera
