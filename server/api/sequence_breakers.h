// From the texts that end a repetition for DRY to the tokens that spell them.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/runner.h"
#include "text/tokenizer/tokenizer.h"

namespace tessera {

// Thread-safe.
class SequenceBreakers {
 public:
  explicit SequenceBreakers(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {}

  // As in llama.cpp, a token that holds a text is a breaker, and so is one that ends with its
  // start, if the tokens of its rest follow. Null if they exceed the limits of DryBreakers.
  std::shared_ptr<const DryBreakers> find(const std::vector<std::string>& texts, int vocab) const;

 private:
  Tokenizer tokenizer_;
  // The search goes through the whole vocabulary, and most requests have the same texts.
  mutable std::mutex mutex_;
  mutable std::vector<std::string> last_texts_;
  mutable std::shared_ptr<const DryBreakers> last_;
};

}  // namespace tessera
