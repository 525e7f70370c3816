#include "runtime/vision/device_encoder.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <utility>

namespace tessera {
namespace {

constexpr size_t kKnownImages = 1 << 14;
constexpr int kLevelRows = 256;

size_t embedding_bytes(const VisionShape& shape, int tokens) {
  return sizeof(float) * tokens * shape.row_width();
}

int count_tokens(const ImageLayout& layout) {
  int tokens = 0;
  for (const ImageLayout::Tile& tile : layout.tiles) tokens += tile.tokens;
  return tokens;
}

// A step in flight may hold the memory after its encoder has gone.
Buffer allocate_host(const std::shared_ptr<Device>& device, size_t bytes) {
  const auto both = std::make_shared<std::pair<std::shared_ptr<Device>, Buffer>>(
      device, device->allocate_host(bytes));
  return {both, both->second.get()};
}

}  // namespace

class DeviceEncoder::Embeddings final : public ImageEmbeddings {
 public:
  Embeddings(DeviceEncoder& encoder, Source source)
      : encoder_(encoder), source_(std::move(source)) {}

  int tokens() const override { return source_.tokens; }
  std::shared_ptr<const EncodedImage> request() override { return encoder_.request(source_); }

 private:
  DeviceEncoder& encoder_;
  Source source_;
};

class DeviceEncoder::JointSleeper final : public Sleeper {
 public:
  JointSleeper(Sleeper& text, Sleeper& vision, std::mutex& vision_mutex)
      : text_(text), vision_(vision), vision_mutex_(vision_mutex) {}

  void set_contents(Contents contents) override { text_.set_contents(contents); }
  size_t host_bytes() const override {
    const std::lock_guard lock(vision_mutex_);
    return text_.host_bytes() + vision_.host_bytes();
  }
  size_t device_bytes() const override { return text_.device_bytes() + vision_.device_bytes(); }
  bool has_room_to_wake(size_t besides) const override {
    return text_.has_room_to_wake(besides + vision_.device_bytes());
  }
  void sleep() override {
    const std::lock_guard lock(vision_mutex_);
    text_.sleep();
    vision_.sleep();
  }
  void wake() override {
    const std::lock_guard lock(vision_mutex_);
    text_.wake();
    vision_.wake();
  }

 private:
  Sleeper& text_;
  Sleeper& vision_;
  std::mutex& vision_mutex_;
};

DeviceEncoder::DeviceEncoder(std::unique_ptr<VisionModel> model, std::shared_ptr<Device> device,
                             const Options& options)
    : options_(options),
      device_(std::move(device)),
      own_sleeper_(options.may_sleep ? device_->enable_sleep() : nullptr),
      model_(std::move(model)),
      cache_bytes_(std::max(options.cache_bytes,
                            embedding_bytes(model_->shape(), model_->shape().max_tokens))),
      arena_(allocate_host(device_, cache_bytes_), cache_bytes_) {
  model_->load(*device_, options.threads);
  if (const VisionShape& own = model_->shape(); own.deepstack > 0)
    level_ = device_->allocate(sizeof(float) * kLevelRows * own.hidden_size);
  device_->synchronize();
}

DeviceEncoder::~DeviceEncoder() = default;

void DeviceEncoder::warm_up() {
  constexpr int kSide = 1024;
  const Image black{{kSide, kSide}, std::vector<uint8_t>(size_t{3} * kSide * kSide)};
  EncodedImage unused{.tokens = count_tokens(layout(black.size))};
  encode(model_->prepare(black), unused);
}

Sleeper* DeviceEncoder::sleep_with(Sleeper* text) {
  if (text == nullptr || own_sleeper_ == nullptr) return text;
  sleeper_ = std::make_unique<JointSleeper>(*text, *own_sleeper_, device_mutex_);
  return sleeper_.get();
}

// The callers' threads.

std::shared_ptr<ImageEmbeddings> DeviceEncoder::open(const Digest& digest,
                                                     std::function<Image()> decode) {
  Source source{.digest = digest, .decode = std::move(decode)};
  if (const std::optional<int> tokens = known_tokens(digest)) {
    source.tokens = *tokens;
  } else {
    const Image image = source.decode();
    source.tokens = count_tokens(layout(image.size));
    if (waiting_bytes_ < options_.waiting_bytes) source.patches = track(model_->prepare(image));
    remember_tokens(digest, source.tokens);
  }
  return std::make_shared<Embeddings>(*this, std::move(source));
}

std::optional<int> DeviceEncoder::known_tokens(const Digest& digest) {
  const std::lock_guard lock(mutex_);
  const auto found = known_.find(digest);
  return found != known_.end() ? std::optional(found->second) : std::nullopt;
}

void DeviceEncoder::remember_tokens(const Digest& digest, int tokens) {
  const std::lock_guard lock(mutex_);
  if (known_.emplace(digest, tokens).second) known_order_.push_back(digest);
  if (known_order_.size() <= kKnownImages) return;
  known_.erase(known_order_.front());
  known_order_.pop_front();
}

// Counts the patches as waiting for as long as they live.
std::shared_ptr<const Patches> DeviceEncoder::track(Patches patches) {
  waiting_bytes_ += patches.pixels.size();
  return {new Patches(std::move(patches)), [this](const Patches* own) {
            waiting_bytes_ -= own->pixels.size();
            delete own;
          }};
}

DeviceEncoder::Result DeviceEncoder::request(Source& source) {
  const std::lock_guard lock(mutex_);
  Result result = results_[source.digest].lock();
  if (result && result->state != EncodedImage::State::kFailed) {
    if (const auto place = std::ranges::find(cached_, result); place != cached_.end())
      cached_.splice(cached_.end(), cached_, place);
  } else {
    std::erase_if(results_, [](const auto& entry) { return entry.second.expired(); });
    results_[source.digest] = result = std::make_shared<EncodedImage>();
    worker_.post([this, source, wanted = std::weak_ptr(result)] { run_job(source, wanted); });
  }
  source.patches.reset();
  return result;
}

// The worker.

void DeviceEncoder::run_job(const Source& source, const std::weak_ptr<EncodedImage>& wanted) {
  // First, so that no job begins once the last request has ended and the device sleeps.
  const std::lock_guard device_lock(device_mutex_);
  const Result result = wanted.lock();
  if (!result) return;
  const auto start = std::chrono::steady_clock::now();
  try {
    result->tokens = source.tokens;
    source.patches ? encode(*source.patches, *result)
                   : encode(model_->prepare(source.decode()), *result);
    const std::lock_guard lock(mutex_);
    cached_.push_back(result);
  } catch (const std::exception& error) {
    result->error = error.what();
    result->state = EncodedImage::State::kFailed;
    return;
  }
  const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
  spdlog::debug("encoded an image of {} tokens in {:.1f} ms", source.tokens, took.count());
  result->state = EncodedImage::State::kReady;
}

void DeviceEncoder::encode(const Patches& patches, EncodedImage& result) {
  const VisionShape& own = shape();
  result.hidden_size = own.hidden_size;
  result.deepstack = own.deepstack;
  result.attention = own.attention;
  result.pinned = device_->info().name != "cpu";
  result.memory = allocate(embedding_bytes(own, result.tokens));
  const Tensor rows = model_->encode(patches);
  if (rows.rows != result.tokens || rows.cols != own.row_width())
    throw std::logic_error("the encoder's result does not match the image's layout");
  if (own.deepstack == 0)
    device_->download(result.memory.get(), rows.data, embedding_bytes(own, rows.rows));
  else
    download_levels(rows, result);
  device_->synchronize();
}

// The runner then copies each level in one piece, when its layer needs it.
void DeviceEncoder::download_levels(Tensor rows, const EncodedImage& result) {
  const int width = result.hidden_size;
  for (int first = 0; first < rows.rows; first += kLevelRows) {
    const Tensor piece{static_cast<float*>(level_.get()), std::min(kLevelRows, rows.rows - first),
                       width};
    for (int level = 0; level <= result.deepstack; ++level) {
      const float* const from = rows.data + ptrdiff_t{first} * rows.cols + ptrdiff_t{level} * width;
      device_->run(CopyColumnsOp{{from, piece.rows, width, rows.cols}, {}, piece});
      device_->download(result.row(level, first), piece.data, sizeof(float) * piece.rows * width);
    }
  }
}

// If running sequences hold too much of the arena, an image gets memory of its own.
Buffer DeviceEncoder::allocate(size_t bytes) {
  while (true) {
    if (Buffer buffer = arena_.try_allocate(bytes)) return buffer;
    Result evicted;  // It is freed without the lock.
    const std::lock_guard lock(mutex_);
    if (cached_.empty()) break;
    evicted = std::move(cached_.front());
    cached_.pop_front();
  }
  return allocate_host(device_, bytes);
}

}  // namespace tessera
