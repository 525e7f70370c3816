// The source of draft tokens for speculative decoding.
#pragma once

#include <span>

#include "kernels/device/device.h"
#include "runtime/pending_tokens.h"

namespace tessera {

class Drafter {
 public:
  virtual ~Drafter() = default;

  virtual int max_drafts() const = 0;

  // Follows each step's sampling, on the device that samples. Enqueues max_drafts() guesses for
  // each of `slots`, into `pending`. A wrong guess costs only time, but it must be in the
  // vocabulary.
  virtual void propose(Device& device, std::span<const int> slots,
                       const PendingTokens& pending) = 0;
};

}  // namespace tessera
