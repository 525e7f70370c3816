#include "models/vision/tower.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "models/step/cache_memory.h"
#include "models/step/step_batches.h"
#include "models/step/workspace.h"

namespace tessera::vision {
namespace {

constexpr int kPassRows = 4096;  // Small tiles are encoded together up to this, which fills a GPU.
constexpr int kMaxSide = 65535;  // As in JPEG. It bounds the memory that resizing takes.

int pool_pages(BatchLimits limits) { return limits.spans * pages_for(limits.context); }

template <class T>
const T* upload(Step& s, WorkspaceId to, std::span<const T> values) {
  s.device().upload(s.memory(to), values.data(), values.size_bytes());
  return static_cast<const T*>(s.memory(to));
}

}  // namespace

struct Tower::Memory {
  Device& device;
  Workspace workspace;
  StepBatches batches;
  CacheMemory cache;
  std::vector<int32_t> pages;
};

PixelNorm read_pixel_norm(const Reader& reader) {
  const PixelNorm norm{reader.per_channel("image_mean", 0.5), reader.per_channel("image_std", 0.5)};
  if (std::ranges::min(norm.deviation) <= 0)
    refuse(reader.settings.path(), "the image processor's image_std must be positive");
  return reader.processor_flag("do_normalize", true) ? norm : PixelNorm{{0, 0, 0}, {1, 1, 1}};
}

Tower::Tower(Reader& reader, ResizeFilter filter)
    : shape_{.hidden_size = reader.text_hidden_size()},
      filter_(reader.filter(filter)),
      weights_(reader.owned) {}

Tower::~Tower() = default;

void Tower::finish(Reader& reader, const PixelNorm& norm) {
  WeightSet& weights = reader.weights;
  shape_.parameters = weights.parameters();
  const int tiles =
      std::clamp(kPassRows / tile_rows(), 1, shape_.max_tokens / shape_.max_tile_tokens);
  limits_ = {.rows = tiles * tile_rows(), .spans = tiles, .context = tile_rows()};

  std::vector<float> scale(patching_.width()), bias(scale.size());
  for (int i = 0; i < patching_.values(); ++i) {
    scale[i] = 1 / (UINT8_MAX * norm.deviation[i % kChannels]);
    bias[i] = -norm.mean[i % kChannels] / norm.deviation[i % kChannels];
  }
  pixel_scale_ = weights.constant(std::move(scale));
  pixel_bias_ = weights.constant(std::move(bias));
  std::vector<int32_t> rows(limits_.rows);
  std::iota(rows.begin(), rows.end(), 0);
  pool_rows_ = weights.constant_table(std::move(rows));
  pool_weights_ = weights.constant(
      std::vector<float>(limits_.rows, 1 / static_cast<float>(patching_.per_token())));

  ModelShape& step = step_shape_;
  step.residual_width = step.hidden_size;
  step.projection_width = std::max(step.projection_width, patching_.width());
  step.activation_width = std::max({step.activation_width, step.hidden_size, patching_.width()});
  const auto add = [&](size_t bytes) {
    return step.add_workspace([bytes](Device&, BatchLimits) { return bytes; });
  };
  const size_t most = limits_.rows;
  bytes_ = add(most * patching_.width());
  term_rows_ = add(most * PositionTerms::kMaxPerPatch * sizeof(int32_t));
  term_weights_ = add(most * PositionTerms::kMaxPerPatch * sizeof(float));
  coordinates_ = add(most * sizeof(PatchPlace));
  out_ = add(sizeof(float) * shape_.max_tokens * shape_.row_width());
}

ImageLayout Tower::layout(ImageSize size) const {
  if (std::min(size.width, size.height) < 1 || std::max(size.width, size.height) > kMaxSide)
    throw std::invalid_argument(fmt::format("it is {} x {}, and each side must be 1 to {} pixels",
                                            size.width, size.height, kMaxSide));
  return lay_out(size);
}

Patches Tower::prepare(const Image& image) const {
  Patches patches{resized(image.size)};
  if (patches.size == image.size)
    patching_.cut(image, patches.size, patches.pixels);
  else
    patching_.cut(resize(image, patches.size, filter_), patches.size, patches.pixels);
  return patches;
}

size_t Tower::device_bytes(Device& device) const {
  const Layouts layouts = device.info().name == "cpu" ? Layouts::kFile : Layouts::kGpu;
  // Device::reserve() takes a byte for each value of the widest input of a GEMM.
  const size_t widest =
      std::max(step_shape_.activation_width, step_shape_.hidden_size * patching_.per_token());
  return weights_->set.sizes(layouts).layers.front().bytes +
         Workspace::bytes(device, step_shape_, limits_, 0) +
         cache_bytes(step_shape_).page * pool_pages(limits_) + widest * limits_.rows;
}

void Tower::load(Device& device, int threads) {
  weights_->set.load(device, threads);
  weights_->rearranged.clear();
  device.reserve(limits_.rows);
  const LayerRange layers{0, step_shape_.layer_count()};
  std::vector<int32_t> pages(pool_pages(limits_));
  std::iota(pages.begin(), pages.end(), 0);
  memory_ = std::make_unique<Memory>(
      device, Workspace(device, step_shape_, limits_, 0),
      StepBatches(device, step_shape_, layers, limits_),
      CacheMemory(device, step_shape_, layers, {}, {.pages = pool_pages(limits_)}),
      std::move(pages));
}

Tensor Tower::encode(const Patches& patches) {
  const int tokens = patching_.tokens(patches.size);
  const size_t tile_bytes = size_t{1} * tokens * patching_.per_token() * patching_.width();
  if (tokens > shape_.max_tile_tokens || tokens * patches.tiles > shape_.max_tokens ||
      patches.pixels.size() != tile_bytes * patches.tiles)
    throw std::logic_error("these patches are not from this model's prepare()");
  const Tensor out{static_cast<float*>(memory_->workspace.family_buffers[out_.index].get()),
                   tokens * patches.tiles, shape_.row_width()};
  memory_->device.set_phase(Phase::kPrefill);
  for (int first = 0; first < patches.tiles; first += limits_.spans) {
    const int tiles = std::min(limits_.spans, patches.tiles - first);
    encode_pass(patches.size, tiles, &patches.pixels[first * tile_bytes],
                some_rows(out, first * tokens, tiles * tokens));
  }
  return out;
}

void Tower::encode_pass(ImageSize tile, int tiles, const uint8_t* pixels, Tensor out) {
  auto& [device, workspace, batches, cache, pages] = *memory_;
  const std::vector<PatchPlace> places = patching_.places(tile);
  const auto rows = static_cast<int>(places.size());
  const size_t tile_pages = pages_for(rows);
  Pass pass{.tile = tile, .out = out};
  std::vector<BatchSpan> spans;
  for (int index = 0; index < tiles; ++index) {
    pass.places.insert(pass.places.end(), places.begin(), places.end());
    spans.push_back({.tokens = rows,
                     .pages = std::span(pages).subspan(index * tile_pages, tile_pages),
                     .slot = index,
                     .bidirectional = true});
  }
  const int layers = step_shape_.layer_count();
  batches.assign(spans, Phase::kPrefill, {}, layers);
  Step s(device, step_shape_, workspace, batches, cache,
         {.rows = tiles * rows, .exit_layer = layers});
  pass.pixels = s.new_projection(patching_.width());
  const uint8_t* bytes =
      upload(s, bytes_, std::span(pixels, pass.places.size() * patching_.width()));
  device.run(PixelsOp{bytes, address_of(pixel_scale_), address_of(pixel_bias_), pass.pixels});
  forward(s, pass);
  s.flush();
}

Tensor Tower::embed_patches(Step& s, Tensor pixels, const Linear& w) const {
  const Tensor x = s.project(pixels, *w.weight, s.new_residual(step_shape_.hidden_size));
  if (w.bias != nullptr) s.device().run(AddBiasOp{x, address_of(w.bias)});
  return x;
}

void Tower::add_positions(Step& s, Tensor x, const VectorWeight* table,
                          const PositionTerms& terms) const {
  const int32_t* rows = upload<int32_t>(s, term_rows_, terms.rows);
  const float* weights = upload<float>(s, term_weights_, terms.weights);
  const int each = static_cast<int>(terms.rows.size()) / x.rows;
  s.device().run(EmbeddingBagOp{address_of(table), rows, weights, each, x, Write::kAdd});
}

const int32_t* Tower::rope_coordinates(Step& s, std::span<const PatchPlace> places) const {
  return reinterpret_cast<const int32_t*>(upload(s, coordinates_, places));
}

Tensor Tower::merged(Tensor x) const {
  return {x.data, x.rows / patching_.per_token(), x.cols * patching_.per_token()};
}

Tensor Tower::pooled(Step& s, Tensor x) const {
  const int each = patching_.per_token();
  const Tensor out = some_rows(s.new_residual(x.cols), 0, x.rows / each);
  s.device().run(
      EmbeddingBagOp{x.data, address_of(pool_rows_), address_of(pool_weights_), each, out});
  return out;
}

}  // namespace tessera::vision
