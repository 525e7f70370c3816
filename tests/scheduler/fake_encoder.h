// Images for the fake runner, which a test encodes when it likes.
#pragma once

#include <deque>
#include <map>
#include <memory>

#include "runtime/vision/image_embeddings.h"
#include "scheduler/request.h"

namespace tessera::testing {

// It caches nothing, so every image that the scheduler asks for counts.
class FakeEncoder {
 public:
  int encoded = 0;
  int broken = -1;  // The image that fails.

  PromptImage image(int id, int position, int tokens) {
    return {{position, tokens},
            {static_cast<uint8_t>(id)},
            std::make_shared<Embeddings>(*this, id, tokens)};
  }

  // Encodes the oldest image that is still wanted.
  void work() {
    for (bool done = false; !done && !jobs_.empty(); jobs_.pop_front()) {
      const auto& [id, wanted] = jobs_.front();
      const std::shared_ptr<EncodedImage> result = wanted.lock();
      if (!result) continue;
      result->error = "broken";
      result->state = id == broken ? EncodedImage::State::kFailed : EncodedImage::State::kReady;
      ++encoded;
      done = true;
    }
  }

  int held() const {
    return static_cast<int>(
        std::ranges::count_if(results_, [](const auto& own) { return !own.second.expired(); }));
  }

 private:
  struct Embeddings final : ImageEmbeddings {
    Embeddings(FakeEncoder& owner, int own_id, int size)
        : encoder(owner), id(own_id), count(size) {}

    int tokens() const override { return count; }
    std::shared_ptr<const EncodedImage> request() override {
      std::shared_ptr<EncodedImage> result = encoder.results_[id].lock();
      if (!result)
        encoder.jobs_.emplace_back(
            id, encoder.results_[id] = result = std::make_shared<EncodedImage>());
      return result;
    }

    FakeEncoder& encoder;
    int id, count;
  };

  std::map<int, std::weak_ptr<EncodedImage>> results_;
  std::deque<std::pair<int, std::weak_ptr<EncodedImage>>> jobs_;
};

}  // namespace tessera::testing
