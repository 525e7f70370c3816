// An image's embeddings, as the scheduler asks for them and the runner reads them.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "models/vision/vision_model.h"

namespace tessera {

// The result of an encoder, in host memory. Nothing but `state` may be read while it is pending.
struct EncodedImage {
  enum class State : uint8_t { kPending, kReady, kFailed };

  std::atomic<State> state = State::kPending;
  std::string error;
  int tokens = 0;
  int hidden_size = 0;
  int deepstack = 0;
  ImageAttention attention = ImageAttention::kCausal;
  Buffer memory;        // [1 + deepstack, tokens, hidden_size]
  bool pinned = false;  // It is from a GPU's allocate_host().

  // Level 0 is the embedding, and level i is added to the result of the first i layers.
  float* row(int level, int token) const {
    return static_cast<float*>(memory.get()) + (ptrdiff_t{level} * tokens + token) * hidden_size;
  }
};

// It must not outlive its encoder. One thread at a time uses it.
class ImageEmbeddings {
 public:
  virtual ~ImageEmbeddings() = default;

  virtual int tokens() const = 0;  // Of all its tiles.
  // Never waits. While someone holds a result that has not failed, this gives the same one. A
  // pending result that nobody holds is not computed.
  virtual std::shared_ptr<const EncodedImage> request() = 0;
};

}  // namespace tessera
