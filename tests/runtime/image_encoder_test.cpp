// The encoder's thread and cache, over a model that copies pixels.
#include <doctest/doctest.h>

#include <stdexcept>
#include <thread>

#include "runtime/vision/device_encoder.h"

namespace tessera::test {
namespace {

constexpr int kWidth = 32;
constexpr int kLevels = 3;
constexpr int kMaxTokens = 300;
constexpr uint8_t kBroken = 255;

float value_at(int shade, int token, int level) {
  return static_cast<float>(shade * 10000 + token * 10 + level);
}

// A token for each column of pixels.
class FakeVision final : public VisionModel {
 public:
  std::atomic<int> encoded = 0;
  std::atomic<bool> paused = false;

  const VisionShape& shape() const override { return shape_; }
  ImageLayout layout(ImageSize size) const override { return {{{.tokens = size.width}}}; }
  Patches prepare(const Image& image) const override { return {image.size, 1, image.rgb}; }
  size_t device_bytes(Device& /*device*/) const override { return 0; }
  void load(Device& /*device*/, int /*threads*/) override {}

  Tensor encode(const Patches& patches) override {
    paused.wait(true);
    if (patches.pixels.front() == kBroken) throw std::runtime_error("out of memory");
    ++encoded;
    rows_.clear();
    for (int token = 0; token < patches.size.width; ++token)
      for (int level = 0; level < kLevels; ++level)
        rows_.insert(rows_.end(), kWidth, value_at(patches.pixels.front(), token, level));
    return {rows_.data(), patches.size.width, shape_.row_width()};
  }

 private:
  VisionShape shape_{.hidden_size = kWidth, .deepstack = kLevels - 1, .max_tokens = kMaxTokens};
  std::vector<float> rows_;
};

using Result = std::shared_ptr<const EncodedImage>;

// Its cache holds three images of 100 tokens.
struct Rig {
  explicit Rig(size_t waiting_bytes = 1 << 20)
      : model(new FakeVision),
        encoder(std::unique_ptr<VisionModel>(model), open_device("cpu", {.threads = 1}),
                {.cache_bytes = 0, .waiting_bytes = waiting_bytes}) {}

  std::shared_ptr<ImageEmbeddings> open(uint8_t shade, int tokens = 100) {
    return encoder.open({shade}, [this, shade, tokens] {
      ++decoded;
      return Image{{tokens, 1}, std::vector<uint8_t>(size_t{3} * tokens, shade)};
    });
  }

  static Result await(const Result& result) {
    while (result->state == EncodedImage::State::kPending) std::this_thread::yield();
    return result;
  }
  Result encode(uint8_t shade, int tokens = 100) { return await(open(shade, tokens)->request()); }

  std::atomic<int> decoded = 0;
  FakeVision* model;
  DeviceEncoder encoder;
};

bool holds(const Result& result, int shade) {
  bool right = result->state == EncodedImage::State::kReady;
  for (int level = 0; right && level < kLevels; ++level)
    for (int token = 0; token < result->tokens; ++token)
      right &= std::count(result->row(level, token), result->row(level, token + 1),
                          value_at(shade, token, level)) == kWidth;
  return right;
}

TEST_CASE("an image is decoded and encoded once, and only if it is asked for") {
  Rig rig;
  CHECK(rig.open(1)->tokens() == 100);
  CHECK(holds(rig.encode(2, kMaxTokens), 2));
  CHECK(holds(rig.encode(2, kMaxTokens), 2));
  CHECK(rig.decoded == 2);
  CHECK(rig.model->encoded == 1);
}

TEST_CASE("the least recently used embeddings go first, and those that are held stay intact") {
  Rig rig;
  for (const uint8_t shade : {1, 2, 3, 1, 4, 1, 3}) rig.encode(shade);
  CHECK(rig.model->encoded == 4);
  CHECK(holds(rig.encode(2), 2));
  CHECK(rig.model->encoded == 5);

  std::vector<Result> held;
  for (uint8_t shade = 10; shade < 20; ++shade) held.push_back(rig.encode(shade, 10 * shade));
  for (int shade = 10; const Result& result : held) CHECK(holds(result, shade++));
}

TEST_CASE("past the limit, images that wait keep no pixels") {
  Rig rig(1);
  const auto first = rig.open(1), second = rig.open(2);
  CHECK(holds(Rig::await(first->request()), 1));
  CHECK(rig.decoded == 2);
  CHECK(holds(Rig::await(second->request()), 2));
  CHECK(rig.decoded == 3);
}

TEST_CASE("an image that nobody waits for any more is skipped") {
  Rig rig;
  rig.model->paused = true;
  const Result first = rig.open(1)->request();
  rig.open(2)->request();
  rig.model->paused = false;
  rig.model->paused.notify_all();
  rig.encode(3);
  CHECK(rig.model->encoded == 2);
}

TEST_CASE("a failure reaches only its own image, and is not remembered") {
  Rig rig;
  const Result failed = rig.encode(kBroken);
  CHECK(failed->state == EncodedImage::State::kFailed);
  CHECK(failed->error == "out of memory");
  CHECK(rig.encode(kBroken) != failed);
  CHECK(holds(rig.encode(1), 1));
  const auto damaged = []() -> Image { throw std::invalid_argument("damaged"); };
  for (int i = 0; i < 2; ++i) CHECK_THROWS_WITH(rig.encoder.open({9}, damaged), "damaged");
}

}  // namespace
}  // namespace tessera::test
