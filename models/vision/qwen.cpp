// The encoder of Qwen3-VL and of Qwen3.5 to 3.8. It keeps an image's shape, and nearly its size.
#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "models/vision/tower.h"

namespace tessera::vision {
namespace {

constexpr int kDefaultMinTokens = 64;    // As in the published processors.
constexpr int kDefaultMaxTokens = 2048;  // A 1080p screenshot, in about 0.5 GB of workspace.
constexpr int kMaxAspectRatio = 200;
constexpr float kEps = 1e-6F;

// Makes one embedding of each token's patches.
struct Merger {
  int layer = 0;  // It reads this layer's result.
  LayerNormWeight norm;
  Linear up, down;
};

class Qwen final : public Tower {
 public:
  explicit Qwen(Reader& reader) : Tower(reader, ResizeFilter::kBicubic) {
    const TowerSizes sizes = reader.sizes({1152, 4304, 27, 16});
    const int hidden = step_shape_.hidden_size = sizes.hidden;
    patching_ =
        reader.patching({"vision.spatial_merge_size", "vision_config.spatial_merge_size"}, {16, 2});
    encoder_ = reader.encoder(sizes, "hidden_act");
    encoder_.declare(step_shape_, sizes.layers, sizes.intermediate);
    step_shape_.projection_width =
        std::max(step_shape_.projection_width, shape_.hidden_size / patching_.per_token() + 1);
    frequencies_ = reader.rope_frequencies(encoder_, 10000);
    read_embedding(reader);
    for (int index = 0; index < sizes.layers; ++index)
      layers_.push_back(read_layer(reader, layer_prefix(reader.root + "blocks.", index), sizes));
    const std::string merger = reader.root + "merger.";
    merger_ = read_merger(reader, reader.layer_norm({"v.post_ln", merger + "norm"}, hidden, kEps),
                          {"mm.0", merger + "linear_fc1"}, {"mm.2", merger + "linear_fc2"});
    read_deepstack(reader);
    reader.refuse_leftovers({reader.root});

    shape_.family = "qwen3vl";
    shape_.marker = shape_.token = "<|image_pad|>";
    read_limits(reader);
    finish(reader, read_pixel_norm(reader));
  }

 private:
  // An image is its own next frame, so the frames' kernels are summed.
  void read_embedding(Reader& reader) {
    WeightSet& weights = reader.weights;
    const int hidden = step_shape_.hidden_size, size = patching_.size;
    const Name patch{"v.patch_embd", reader.root + "patch_embed.proj"};
    std::vector<float> kernel;
    if (reader.is_gguf()) {
      kernel = weights.read_array(patch + ".weight", {hidden, kChannels, size, size});
      std::ranges::transform(
          kernel, weights.read_array(patch + ".weight.1", {hidden, kChannels, size, size}),
          kernel.begin(), std::plus());
    } else {
      const int frames = reader.settings.size({"", "vision_config.temporal_patch_size"}, 2);
      const std::vector<float> all =
          weights.read_array(patch + ".weight", {hidden, kChannels, frames, size, size});
      const size_t area = patching_.values() / kChannels;
      kernel.resize(all.size() / frames);
      for (size_t i = 0; i < all.size(); ++i) kernel[i / area / frames * area + i % area] += all[i];
    }
    embedding_ = {
        reader.matrix(patching_.width(), Reader::as_cut(kernel, patching_, ChannelOrder::kFirst)),
        weights.vector({{patch + ".bias", hidden}})};
    const Name table{"v.position_embd.weight", reader.root + "pos_embed.weight"};
    table_side_ = static_cast<int>(std::sqrt(weights.rows_of(table)));
    positions_ = weights.array(table, {int64_t{table_side_} * table_side_, hidden});
  }

  static EncoderLayer read_layer(Reader& reader, const Name& layer, TowerSizes sizes) {
    const int hidden = sizes.hidden, inner = sizes.intermediate;
    return {
        .attention_norm = reader.layer_norm(layer + Name{"ln1", "norm1"}, hidden, kEps),
        .ffn_norm = reader.layer_norm(layer + Name{"ln2", "norm2"}, hidden, kEps),
        .qkv = reader.linear(hidden, {{layer + Name{"attn_qkv", "attn.qkv"}, int64_t{3} * hidden}}),
        .out = reader.linear(hidden, {{layer + Name{"attn_out", "attn.proj"}, hidden}}),
        .up = reader.linear(hidden, {{layer + Name{"ffn_up", "mlp.linear_fc1"}, inner}}),
        .down = reader.linear(inner, {{layer + Name{"ffn_down", "mlp.linear_fc2"}, hidden}})};
  }

  int merged_width() const { return step_shape_.hidden_size * patching_.per_token(); }

  Merger read_merger(Reader& reader, LayerNormWeight norm, const Name& up, const Name& down) const {
    return {.norm = norm,
            .up = reader.linear(merged_width(), {{up, merged_width()}}),
            .down = reader.linear(merged_width(), {{down, shape_.hidden_size}})};
  }

  void read_deepstack(Reader& reader) {
    const std::string list = reader.root + "deepstack_merger_list.";
    const Name key{"", "vision_config.deepstack_visual_indexes"};
    std::vector<int> tapped;
    if (reader.weights.has_any({"", list}))
      tapped = reader.settings.has(key) ? reader.settings.counts(key) : std::vector{8, 16, 24};
    for (int layer = 0; layer < std::ssize(layers_); ++layer)
      if (reader.weights.has_any({fmt::format("v.deepstack.{}.", layer), ""}))
        tapped.push_back(layer);
    if (!std::ranges::is_sorted(tapped) ||
        (!tapped.empty() && tapped.back() >= std::ssize(layers_)))
      reader.settings.reject(key, "must be layers of the encoder, in rising order");
    for (const int layer : tapped) {
      const Name own{fmt::format("v.deepstack.{}.", layer),
                     fmt::format("{}{}.", list, deepstack_.size())};
      deepstack_.push_back(
          read_merger(reader, reader.layer_norm(own + "norm", merged_width(), kEps),
                      own + Name{"fc1", "linear_fc1"}, own + Name{"fc2", "linear_fc2"}));
      deepstack_.back().layer = layer;
    }
    shape_.deepstack = static_cast<int>(deepstack_.size());
    const bool takes_it = reader.text.architecture().find("vl") != std::string::npos;
    const int wanted =
        takes_it ? reader.text.count({"n_deepstack_layers", ""}, shape_.deepstack) : 0;
    if (wanted != shape_.deepstack)
      refuse(reader.settings.path(), "this projector has {} deepstack layers, and {} takes {}",
             shape_.deepstack, reader.text.path().string(), wanted);
  }

  void read_limits(const Reader& reader) {
    const int area = patching_.token_side() * patching_.token_side();
    const auto pixels = [&](const char* key, const char* newer_key, int tokens) {
      const auto otherwise = static_cast<int>(std::min<int64_t>(int64_t{tokens} * area, INT32_MAX));
      return reader.processor_size(key, reader.processor_size(newer_key, otherwise));
    };
    const int own_max = pixels("max_pixels", "size/longest_edge", kDefaultMaxTokens) / area;
    shape_.max_tokens = shape_.max_tile_tokens =
        reader.max_tokens(std::clamp(own_max, 1, kDefaultMaxTokens));
    max_pixels_ = static_cast<double>(shape_.max_tokens) * area;
    min_pixels_ = reader.limits.min > 0
                      ? static_cast<double>(reader.limits.min) * area
                      : pixels("min_pixels", "size/shortest_edge", kDefaultMinTokens);
    min_pixels_ = std::min(min_pixels_, max_pixels_);
  }

  // The processor's smart_resize(), except that the result is never past the limit.
  ImageSize resized(ImageSize size) const override {
    const double width = size.width, height = size.height, side = patching_.token_side();
    if (std::max(width, height) > kMaxAspectRatio * std::min(width, height))
      throw std::invalid_argument(
          fmt::format("it is {} x {}, and this model takes no side over {} times the other",
                      size.width, size.height, kMaxAspectRatio));
    double columns = std::nearbyint(width / side), rows = std::nearbyint(height / side);
    if (columns * rows * side * side < min_pixels_) {
      const double growth = std::sqrt(min_pixels_ / (width * height));
      columns = std::ceil(width * growth / side);
      rows = std::ceil(height * growth / side);
    }
    if (const double most = shape_.max_tokens; columns * rows > most) {
      const double shrinkage = std::sqrt(width * height / max_pixels_);
      columns = std::clamp(std::floor(width / shrinkage / side), 1.0, most);
      rows = std::clamp(std::floor(height / shrinkage / side), 1.0, most);
    }
    return {static_cast<int>(columns * side), static_cast<int>(rows * side)};
  }

  ImageLayout lay_out(ImageSize size) const override {
    const ImageSize tile = resized(size);
    return {{{.tokens = patching_.tokens(tile), .columns = tile.width / patching_.token_side()}}};
  }

  // Bilinear, with the corners of the table on those of the image.
  PositionTerms interpolate_positions(const Pass& pass) const {
    const int last = table_side_ - 1;
    const auto locate = [&](int index, int pixels) {
      const float at = static_cast<float>(index * last) /
                       static_cast<float>(std::max(pixels / patching_.size - 1, 1));
      return std::pair(static_cast<int>(at), at - std::floor(at));
    };
    PositionTerms terms;
    for (const PatchPlace place : pass.places) {
      const auto [top, down] = locate(place.row, pass.tile.height);
      const auto [left, right] = locate(place.column, pass.tile.width);
      for (const int y : {0, 1})
        for (const int x : {0, 1})
          terms.add(std::min(top + y, last) * table_side_ + std::min(left + x, last),
                    (y == 0 ? 1 - down : down) * (x == 0 ? 1 - right : right));
    }
    return terms;
  }

  // Writes each token's embedding number `index`.
  void merge(Step& s, const Merger& w, Activations normed, Tensor out, int index) const {
    const Activations inner = linear(s, normed, w.up, Nonlinearity::kGelu);
    const Tensor rows = some_rows(s.new_projection(shape_.hidden_size), 0, out.rows);
    s.project(inner, *w.down.weight, rows);
    s.device().run(AddBiasOp{rows, address_of(w.down.bias)});
    s.device().run(CopyColumnsOp{rows, {}, out, index * shape_.hidden_size});
  }

  void forward(Step& s, const Pass& pass) const override {
    const Tensor x = embed_patches(s, pass.pixels, embedding_), tokens = merged(x);
    add_positions(s, x, positions_, interpolate_positions(pass));
    const GridRope rope{rope_coordinates(s, pass.places), address_of(frequencies_)};
    for (int index = 0, tap = 0; index < std::ssize(layers_); ++index) {
      encoder_layer(s, encoder_, layers_[index], x, rope);
      for (; tap < shape_.deepstack && deepstack_[tap].layer == index; ++tap) {
        const Activations normed = s.new_activations(tokens.rows, tokens.cols);
        s.device().run(LayerNormOp{tokens, deepstack_[tap].norm.on_device(), normed});
        merge(s, deepstack_[tap], normed, pass.out, 1 + tap);
      }
    }
    // The last merger alone normalises each patch by itself.
    s.device().run(LayerNormOp{.x = x, .norm = merger_.norm.on_device(), .in_place = true});
    const Activations normed = s.new_activations(tokens.rows, tokens.cols);
    s.device().run(ToActivationsOp{tokens, normed});
    merge(s, merger_, normed, pass.out, 0);
  }

  double min_pixels_ = 0, max_pixels_ = 0;
  Encoder encoder_;
  Linear embedding_;
  int table_side_ = 0;
  const VectorWeight *positions_ = nullptr, *frequencies_ = nullptr;
  std::vector<EncoderLayer> layers_;
  Merger merger_;
  std::vector<Merger> deepstack_;
};

}  // namespace

std::unique_ptr<VisionModel> read_qwen(Reader& reader) { return std::make_unique<Qwen>(reader); }

}  // namespace tessera::vision
