#include "scheduler/image_feed.h"

#include <algorithm>
#include <utility>

#include "runtime/vision/image_embeddings.h"

namespace tessera {

std::optional<std::string> ImageFeed::poll(std::span<const PromptImage> images, int position,
                                           const RunnerLimits& limits) {
  const auto ahead = std::ranges::upper_bound(images, position, {}, &PromptImage::end);
  const auto index = static_cast<size_t>(ahead - images.begin());
  held_.resize(images.size());
  std::fill_n(held_.begin(), index, nullptr);
  ready_until_ = kAll;
  for (size_t i = index; i < images.size(); ++i) {
    if (images[i].position >= position + 2 * limits.step_tokens) {
      ready_until_ = std::min(ready_until_, images[i].position);
      break;
    }
    if (!held_[i]) held_[i] = images[i].embeddings->request();
    const EncodedImage::State state = held_[i]->state;
    if (state == EncodedImage::State::kFailed) return held_[i]->error;
    if (state == EncodedImage::State::kPending)
      ready_until_ = std::min(ready_until_, images[i].position);
  }
  return std::nullopt;
}

int ImageFeed::available(int position, int unscheduled, const RunnerLimits& limits) const {
  // Each pass reads all the weights, so a few tokens had better wait for the image after them.
  constexpr int kWorthAPass = 256;
  if (!is_waiting()) return unscheduled;
  int tokens = ready_until_ - position;
  if (limits.bidirectional_image_tokens == 0) tokens -= tokens % limits.chunk_alignment;
  return tokens >= std::min(kWorthAPass, limits.step_tokens) ? tokens : 0;
}

}  // namespace tessera
