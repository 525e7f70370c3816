// SigLIP on square tiles, under SmolVLM's pixel shuffle or Gemma 3's pooling.
#include <algorithm>
#include <cmath>

#include "models/vision/tower.h"

namespace tessera::vision {
namespace {

constexpr int kMaxImageSide = 4096;  // Idefics3's processor's, and ample for a tile.

int read_side(const Reader& reader) {
  const Name key{"vision.image_size", "vision_config.image_size"};
  const int side = reader.settings.size(key, 224);
  if (side > kMaxImageSide) reader.settings.reject(key, "is too large");
  return side;
}

class Siglip : public Tower {
 protected:
  Siglip(Reader& reader, ResizeFilter filter, TowerSizes defaults, Patching patching)
      : Tower(reader, filter) {
    const TowerSizes sizes = reader.sizes(defaults);
    const int hidden = step_shape_.hidden_size = sizes.hidden;
    patching_ = patching;
    const int side = read_side(reader);
    tile_ = {side, side};
    const int64_t across = side / patching.size;
    if (across == 0 || across % patching.merge != 0)
      refuse(reader.settings.path(), "{} patches a side cannot be merged by {}", across,
             patching.merge);
    shape_.max_tokens = shape_.max_tile_tokens = patching.tokens(tile_);
    encoder_ = reader.encoder(sizes, "hidden_act");
    encoder_.declare(step_shape_, sizes.layers, sizes.intermediate);

    WeightSet& weights = reader.weights;
    const Name root{"v.", reader.root},
        patch = root + Name{"patch_embd", "embeddings.patch_embedding"};
    const std::vector<float> kernel =
        weights.read_array(patch + ".weight", {hidden, kChannels, patching.size, patching.size});
    embedding_ = {
        reader.matrix(patching.width(), Reader::as_cut(kernel, patching, ChannelOrder::kFirst)),
        weights.vector({{patch + ".bias", hidden}})};
    positions_ =
        weights.array(root + Name{"position_embd", "embeddings.position_embedding"} + ".weight",
                      {across * across, hidden});
    const float eps = reader.eps("layer_norm_eps");
    for (int index = 0; index < sizes.layers; ++index)
      layers_.push_back(
          read_layer(reader, layer_prefix(reader.root + "encoder.layers.", index), sizes, eps));
    norm_ = reader.layer_norm(root + Name{"post_ln", "post_layernorm"}, hidden, eps);
    weights.skip_all({"", reader.root + "head."});
  }

  ImageSize resized(ImageSize /*size*/) const override { return tile_; }

  Tensor features(Step& s, const Pass& pass) const {
    const Tensor x = embed_patches(s, pass.pixels, embedding_);
    PositionTerms terms;
    for (const auto [row, column] : pass.places)
      terms.add(row * (tile_.width / patching_.size) + column);
    add_positions(s, x, positions_, terms);
    for (const EncoderLayer& layer : layers_) encoder_layer(s, encoder_, layer, x);
    s.device().run(LayerNormOp{.x = x, .norm = norm_.on_device(), .in_place = true});
    return x;
  }

  ImageSize tile_;

 private:
  static EncoderLayer read_layer(Reader& reader, const Name& layer, TowerSizes sizes, float eps) {
    const int hidden = sizes.hidden;
    Name up = layer + Name{"ffn_up", "mlp.fc1"}, down = layer + Name{"ffn_down", "mlp.fc2"};
    // Older projectors have these two names the wrong way round.
    if (reader.is_gguf() && reader.weights.rows_of(up + ".weight") != sizes.intermediate)
      std::swap(up, down);
    const auto head = [&](const std::string& part) {
      return Part{layer + Name{"attn_" + part, "self_attn." + part + "_proj"}, hidden};
    };
    return {.attention_norm = reader.layer_norm(layer + Name{"ln1", "layer_norm1"}, hidden, eps),
            .ffn_norm = reader.layer_norm(layer + Name{"ln2", "layer_norm2"}, hidden, eps),
            .qkv = reader.linear(hidden, {head("q"), head("k"), head("v")}),
            .out = reader.linear(hidden, {head("out")}),
            .up = reader.linear(hidden, {{up, sizes.intermediate}}),
            .down = reader.linear(sizes.intermediate, {{down, hidden}})};
  }

  Encoder encoder_;
  Linear embedding_;
  const VectorWeight* positions_ = nullptr;
  std::vector<EncoderLayer> layers_;
  LayerNormWeight norm_;
};

// An image is stretched over a grid of tiles, which one tile of the whole image follows.
class SmolVlm final : public Siglip {
 public:
  explicit SmolVlm(Reader& reader)
      : Siglip(reader, ResizeFilter::kLanczos, {1152, 3072, 12, 16},
               reader.patching({"vision.projector.scale_factor", "scale_factor"}, {32, 2})) {
    const int side = tile_.width, tokens = shape_.max_tile_tokens;
    const int stored = reader.is_gguf()
                           ? reader.settings.size({"vision.preproc_image_size", ""}, side)
                           : reader.processor_size("size/longest_edge", 4 * side);
    longest_edge_ = std::min(stored, kMaxImageSide);
    splits_ = reader.processor_flag("do_image_splitting", true);
    const auto tokens_of = [&](int across) {
      return (across > 1 ? across * across + 1 : 1) * tokens;
    };
    int across = splits_ ? tiles_over(longest_edge_) : 1;
    const int most = reader.max_tokens(tokens_of(across));
    while (across > 1 && tokens_of(across) > most) longest_edge_ = --across * side;

    shape_.family = "smolvlm";
    shape_.marker = shape_.token = "<image>";
    shape_.max_tokens = tokens_of(across);
    const std::string connector = "model.connector.";
    projection_ =
        reader.matrix(step_shape_.hidden_size * patching_.per_token(),
                      {{"mm.model.fc.weight", connector + "modality_projection.proj.weight"},
                       shape_.hidden_size});
    reader.refuse_leftovers({reader.root, connector});
    finish(reader, read_pixel_norm(reader));
  }

  Patches prepare(const Image& image) const override {
    const auto [columns, rows] = grid_of(image.size);
    const ImageSize all{columns * tile_.width, rows * tile_.height};
    const Image stretched = resize(resize(image, scaled(image.size), filter_), all, filter_);
    Patches patches{tile_, columns * rows};
    patching_.cut(stretched, tile_, patches.pixels);
    if (patches.tiles == 1) return patches;
    patching_.cut(resize(stretched, tile_, filter_), tile_, patches.pixels);
    ++patches.tiles;
    return patches;
  }

 private:
  int tiles_over(int pixels) const { return (pixels + tile_.width - 1) / tile_.width; }

  // The shorter side, at this size's aspect ratio. It is rounded as the processor's is.
  static int shorter_side(ImageSize size, int longer) {
    const double ratio = static_cast<double>(size.width) / size.height;
    return static_cast<int>(size.width >= size.height ? longer / ratio : longer * ratio);
  }

  static ImageSize oriented(ImageSize like, int longer, int shorter) {
    shorter = std::clamp(shorter, 1, longer);
    return like.width >= like.height ? ImageSize{longer, shorter} : ImageSize{shorter, longer};
  }

  ImageSize scaled(ImageSize size) const {
    const int shorter = shorter_side(size, longest_edge_);
    return oriented(size, longest_edge_, shorter + shorter % 2);
  }

  ImageSize grid_of(ImageSize size) const {  // In tiles.
    const int longer = splits_ ? tiles_over(longest_edge_) : 1;
    return oriented(size, longer, tiles_over(shorter_side(scaled(size), longer * tile_.width)));
  }

  ImageLayout lay_out(ImageSize size) const override {
    const std::string around = "<fake_token_around_image>";
    const auto [columns, rows] = grid_of(size);
    ImageLayout layout{.after = around};
    for (int tile = 0; columns * rows > 1 && tile < columns * rows; ++tile) {
      const int row = tile / columns, column = tile % columns;
      layout.tiles.push_back({fmt::format("{}{}<row_{}_col_{}>", row > 0 && column == 0 ? "\n" : "",
                                          around, row + 1, column + 1),
                              shape_.max_tile_tokens});
    }
    layout.tiles.push_back(
        {(layout.tiles.empty() ? "" : "\n\n") + around + "<global-img>", shape_.max_tile_tokens});
    return layout;
  }

  void forward(Step& s, const Pass& pass) const override {
    s.project(merged(features(s, pass)), *projection_, pass.out);
  }

  int longest_edge_ = 0;
  bool splits_ = true;
  const MatrixWeight* projection_ = nullptr;
};

// An image is stretched over one tile.
class Gemma3 final : public Siglip {
 public:
  explicit Gemma3(Reader& reader)
      : Siglip(reader, ResizeFilter::kBilinear, {768, 3072, 12, 12}, read_patching(reader)) {
    shape_.family = "gemma3";
    shape_.marker = "<start_of_image>";
    // GGUF's vocabulary may end before the image's own token.
    shape_.token = reader.text.format() == FileFormat::kGguf ? "<pad>" : "<image_soft_token>";
    shape_.attention = ImageAttention::kBidirectional;

    const int inputs = step_shape_.hidden_size, outputs = shape_.hidden_size;
    const Name projector{
        "mm.", find_prefix(reader.settings.files(), "mm_soft_emb_norm.weight").value_or("")};
    std::vector<float> gains = reader.weights.read_vector(
        {projector + Name{"soft_emb_norm.weight", "mm_soft_emb_norm.weight"}, inputs});
    if (!reader.is_gguf())  // The converter has added this.
      for (float& gain : gains) gain += 1;
    norm_ = {reader.weights.learned(std::move(gains)), reader.eps("layer_norm_eps")};
    const std::vector<float> by_input = reader.weights.read_array(
        projector + Name{"input_projection.weight", "mm_input_projection_weight"},
        {inputs, outputs});
    std::vector<float> by_output(by_input.size());
    for (size_t i = 0; i < by_input.size(); ++i)
      by_output[i % outputs * inputs + i / outputs] = by_input[i];
    projection_ = reader.matrix(inputs, std::move(by_output));
    reader.refuse_leftovers({reader.root, projector.safetensors});
    finish(reader, read_pixel_norm(reader));
  }

 private:
  static Patching read_patching(const Reader& reader) {
    const Name merge{"vision.projector.scale_factor", ""};
    const Patching stored = reader.patching(merge, {16, 4});
    if (reader.is_gguf()) return stored;
    const auto tokens =
        static_cast<int>(std::sqrt(reader.settings.size({"", "mm_tokens_per_image"}, 256)));
    return reader.patching(merge, {16, std::max(read_side(reader) / stored.size / tokens, 1)});
  }

  ImageLayout lay_out(ImageSize /*size*/) const override {
    return {{{"\n\n<start_of_image>", shape_.max_tokens}}, "<end_of_image>\n\n"};
  }

  void forward(Step& s, const Pass& pass) const override {
    s.project(s.rms_norm(pooled(s, features(s, pass)), norm_), *projection_, pass.out);
  }

  NormWeight norm_;
  const MatrixWeight* projection_ = nullptr;
};

}  // namespace

std::unique_ptr<VisionModel> read_smolvlm(Reader& reader) {
  return std::make_unique<SmolVlm>(reader);
}

std::unique_ptr<VisionModel> read_gemma3(Reader& reader) {
  return std::make_unique<Gemma3>(reader);
}

}  // namespace tessera::vision
