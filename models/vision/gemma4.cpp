// Gemma 4's encoders: a transformer in the style of its text model, or in the unified models only a
// linear layer. Both scale an image to fill their budget of tokens, and keep its shape.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "models/vision/tower.h"

namespace tessera::vision {
namespace {

constexpr int kDefaultTokens = 280;

class Gemma4 : public Tower {
 protected:
  explicit Gemma4(Reader& reader) : Tower(reader, ResizeFilter::kBicubic) {
    patching_ = reader.patching(
        {"vision.projector.scale_factor", "vision_config.pooling_kernel_size"}, {16, 3});
    shape_.family = "gemma4";
    shape_.marker = "<|image|>";
    shape_.token = "<pad>";  // An image's rows take its per-layer embeddings.
    shape_.max_tokens = shape_.max_tile_tokens =
        reader.max_tokens(reader.processor_size("max_soft_tokens", kDefaultTokens));
  }

  // GGUF does not say. Of the published models, only those with per-layer embeddings are causal.
  static bool is_bidirectional(const Settings& text) {
    if (text.format() == FileFormat::kGguf)
      return text.count({"embedding_length_per_layer_input", ""}, 0) == 0;
    return text.text({"", "use_bidirectional_attention"}, "") == "vision";
  }

  // A table for columns and one for rows, of which only what an image can reach is kept.
  void read_positions(Reader& reader, const Name& name, bool interleaved) {
    WeightSet& weights = reader.weights;
    const int hidden = step_shape_.hidden_size;
    const std::vector<int64_t>& stored = weights.shape_of(name);
    const int64_t length = stored.size() == 3 ? stored[interleaved ? 0 : 1] : 0;
    const HostMatrix table = interleaved ? weights.take(name, {length, 2, hidden})
                                         : weights.take(name, {2, length, hidden});
    const int reach = shape_.max_tokens * patching_.merge;
    if (reach > length)
      refuse(reader.settings.path(), "this encoder takes --image-max-tokens of up to {}, not {}",
             length / patching_.merge, shape_.max_tokens);
    weights.make_readable(table);
    std::vector<float> kept(size_t{2} * reach * hidden);
    for (int row = 0; row < 2 * reach; ++row)
      decode_row(table, interleaved ? row : row % 2 * static_cast<int>(length) + row / 2,
                 &kept[size_t{1} * row * hidden]);
    positions_ = weights.learned(std::move(kept));
  }

  void read_projection(Reader& reader, const std::string& prefix) {
    const int hidden = step_shape_.hidden_size;
    projection_norm_ = {reader.weights.constant(std::vector<float>(hidden, 1)),
                        reader.eps("rms_norm_eps")};
    projection_ = reader.matrix(
        hidden, {{"mm.input_projection.weight", prefix + "embedding_projection.weight"},
                 shape_.hidden_size});
  }

  void add_positions(Step& s, Tensor x, const Pass& pass) const {
    PositionTerms terms;
    for (const auto [row, column] : pass.places) {
      terms.add(2 * column);
      terms.add(2 * row + 1);
    }
    Tower::add_positions(s, x, positions_, terms);
  }

  void project(Step& s, Tensor x, Tensor out) const {
    s.project(s.rms_norm(x, projection_norm_), *projection_, out);
  }

 private:
  ImageSize resized(ImageSize size) const final {
    const int side = patching_.token_side(), most = shape_.max_tokens;
    const double scale = std::sqrt(static_cast<double>(most) * side * side /
                                   (static_cast<double>(size.width) * size.height));
    const auto tokens_along = [&](int length, int other) {
      if (scale * other < side) return std::min(length / other, most);
      return static_cast<int>(scale * length / side);
    };
    return {std::max(tokens_along(size.width, size.height), 1) * side,
            std::max(tokens_along(size.height, size.width), 1) * side};
  }

  ImageLayout lay_out(ImageSize size) const final {
    return {{{"<|image>", patching_.tokens(resized(size))}}, "<image|>"};
  }

  const VectorWeight* positions_ = nullptr;
  NormWeight projection_norm_;
  const MatrixWeight* projection_ = nullptr;
};

struct Range {
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();

  bool clips() const { return std::isfinite(low) || std::isfinite(high); }
};

// clamp(clamp(x, input) w^T, output)
struct ClippedLinear {
  const MatrixWeight* weight = nullptr;
  Range input, output;
};

struct Layer {
  NormWeight attention_norm, post_attention_norm, ffn_norm, post_ffn_norm;
  std::array<ClippedLinear, 3> qkv;
  EncoderHeads heads;
  ClippedLinear out, gate, up, down;
};

class Gemma4Transformer final : public Gemma4 {
 public:
  explicit Gemma4Transformer(Reader& reader) : Gemma4(reader) {
    if (is_bidirectional(reader.text)) shape_.attention = ImageAttention::kBidirectionalInWindows;
    WeightSet& weights = reader.weights;
    const TowerSizes sizes = reader.sizes({768, 3072, 16, 12});
    const int hidden = step_shape_.hidden_size = sizes.hidden, size = patching_.size;
    encoder_ = reader.encoder(sizes, "hidden_activation");
    encoder_.declare(step_shape_, sizes.layers, sizes.intermediate);
    step_shape_.branch_width = std::max(hidden, sizes.intermediate);
    clipped_ = step_shape_.add_tensor_workspace(step_shape_.branch_width);
    frequencies_ = reader.rope_frequencies(encoder_, 100);

    const Name root{"v.", reader.root};
    const Name patch = root + Name{"patch_embd.weight", "patch_embedder.input_proj.weight"};
    const std::vector<float> kernel =
        reader.is_gguf()
            ? Reader::as_cut(weights.read_array(patch, {hidden, kChannels, size, size}), patching_,
                             ChannelOrder::kFirst)
            : Reader::as_cut(weights.read_array(patch, {hidden, patching_.values()}), patching_,
                             ChannelOrder::kLast);
    embedding_ = {reader.matrix(patching_.width(), kernel)};
    read_positions(reader,
                   root + Name{"position_embd.weight", "patch_embedder.position_embedding_table"},
                   false);
    const VectorWeight* ones = weights.constant(std::vector<float>(encoder_.head_size, 1));
    for (int index = 0; index < sizes.layers; ++index)
      layers_.push_back(
          read_layer(reader, layer_prefix(reader.root + "encoder.layers.", index), sizes, ones));
    read_standardisation(weights, root);
    const std::string embedder = "model.embed_vision.";
    read_projection(reader, embedder);
    reader.refuse_leftovers({reader.root, embedder});
    // The processor gives 0 to 1, and the model makes that -1 to 1.
    finish(reader, {{0.5, 0.5, 0.5}, {0.5, 0.5, 0.5}});
  }

 private:
  static Range read_range(Reader& reader, const Name& prefix) {
    if (!reader.weights.has(prefix + "_min")) return {};
    return {reader.scalar(prefix + "_min"), reader.scalar(prefix + "_max")};
  }

  Layer read_layer(Reader& reader, const Name& layer, TowerSizes sizes,
                   const VectorWeight* ones) const {
    const int hidden = sizes.hidden, inner = sizes.intermediate, head = encoder_.head_size;
    const float eps = reader.eps("rms_norm_eps");
    const auto norm = [&](const Name& name, int size) {
      return NormWeight{reader.weights.vector({{layer + name + ".weight", size}}), eps};
    };
    const auto linear = [&](const Name& name, int inputs, int outputs) {
      const Name own = layer + name;
      return ClippedLinear{
          reader.matrix(inputs, {own + Name{".weight", ".linear.weight"}, outputs}),
          read_range(reader, own + ".input"), read_range(reader, own + ".output")};
    };
    return {.attention_norm = norm({"ln1", "input_layernorm"}, hidden),
            .post_attention_norm = norm({"attn_post_norm", "post_attention_layernorm"}, hidden),
            .ffn_norm = norm({"ln2", "pre_feedforward_layernorm"}, hidden),
            .post_ffn_norm = norm({"ffn_post_norm", "post_feedforward_layernorm"}, hidden),
            .qkv = {linear({"attn_q", "self_attn.q_proj"}, hidden, hidden),
                    linear({"attn_k", "self_attn.k_proj"}, hidden, hidden),
                    linear({"attn_v", "self_attn.v_proj"}, hidden, hidden)},
            .heads = {.q_norm = norm({"attn_q_norm", "self_attn.q_norm"}, head),
                      .k_norm = norm({"attn_k_norm", "self_attn.k_norm"}, head),
                      .v_norm = {ones, eps},
                      .scale = 1},
            .out = linear({"attn_out", "self_attn.o_proj"}, hidden, hidden),
            .gate = linear({"ffn_gate", "mlp.gate_proj"}, hidden, inner),
            .up = linear({"ffn_up", "mlp.up_proj"}, hidden, inner),
            .down = linear({"ffn_down", "mlp.down_proj"}, inner, hidden)};
  }

  // (sqrt(hidden size) x - std_bias) * std_scale, as one scale and one bias.
  void read_standardisation(WeightSet& weights, const Name& root) {
    const int hidden = step_shape_.hidden_size;
    std::vector<float> scale(hidden, 1), bias(hidden, 0);
    if (weights.has(root + "std_bias")) {
      scale = weights.read_vector({root + "std_scale", hidden});
      bias = weights.read_vector({root + "std_bias", hidden});
    }
    for (int i = 0; i < hidden; ++i) {
      bias[i] *= -scale[i];
      scale[i] *= std::sqrt(static_cast<float>(hidden));
    }
    scale_ = weights.constant(std::move(scale));
    bias_ = weights.constant(std::move(bias));
  }

  static Tensor clip(Step& s, Tensor x, Range range) {
    if (range.clips()) s.device().run(AffineOp{.x = x, .low = range.low, .high = range.high});
    return x;
  }

  Tensor apply(Step& s, const ClippedLinear& w, Tensor x, const NormWeight& norm,
               Tensor out) const {
    if (!w.input.clips()) return clip(s, s.project(s.rms_norm(x, norm), *w.weight, out), w.output);
    const Tensor input = s.tensor(clipped_, x.cols);
    s.device().run(CopyColumnsOp{x, norm.on_device(), input});
    return clip(s, s.project(clip(s, input, w.input), *w.weight, out), w.output);
  }

  Tensor apply(Step& s, const ClippedLinear& w, Activations x) const {  // Gives a branch.
    const Tensor out = s.new_branch(step_shape_.hidden_size);
    if (!w.input.clips()) return clip(s, s.project(x, *w.weight, out), w.output);
    const Tensor input = s.tensor(clipped_, x.cols);
    s.device().run(FromActivationsOp{x, input});
    return clip(s, s.project(clip(s, input, w.input), *w.weight, out), w.output);
  }

  // Each projection has ranges of its own, so they cannot be stacked.
  Tensor attention(Step& s, const Layer& w, Tensor x, const GridRope& rope) const {
    const Tensor qkv = s.new_projection(3 * x.cols);
    for (int part = 0; part < 3; ++part) {
      const Tensor heads = apply(s, w.qkv[part], x, w.attention_norm, s.new_branch(x.cols));
      s.device().run(CopyColumnsOp{heads, {}, qkv, part * x.cols});
    }
    const Activations all = s.new_activations(qkv.cols);
    s.device().run(ToActivationsOp{qkv, all});
    EncoderHeads heads = w.heads;
    heads.rope = rope;
    return apply(s, w.out, encoder_attention(s, encoder_, all, heads));
  }

  Tensor ffn(Step& s, const Layer& w, Tensor x) const {
    const int inner = w.up.weight->loaded->rows();
    const Tensor gate = apply(s, w.gate, x, w.ffn_norm, s.new_projection(inner));
    const Tensor up = apply(s, w.up, x, w.ffn_norm, s.new_branch(inner));
    return apply(s, w.down, s.activate(gate, up, {Activation::Curve::kGelu}));
  }

  void forward(Step& s, const Pass& pass) const override {
    Tensor x = embed_patches(s, pass.pixels, embedding_);
    add_positions(s, x, pass);
    std::vector<PatchPlace> column_first = pass.places;
    for (auto& [row, column] : column_first) std::swap(row, column);
    const GridRope rope{rope_coordinates(s, column_first), address_of(frequencies_), true};
    const auto add = [&](Tensor branch, const NormWeight& norm) {
      x = s.add_normed(x, branch, norm, 1, s.new_residual(x.cols));
    };
    for (const Layer& w : layers_) {
      add(attention(s, w, x, rope), w.post_attention_norm);
      add(ffn(s, w, x), w.post_ffn_norm);
    }
    const Tensor tokens = pooled(s, x);
    s.device().run(AffineOp{tokens, address_of(scale_), address_of(bias_)});
    project(s, tokens, pass.out);
  }

  Encoder encoder_;
  WorkspaceId clipped_;
  Linear embedding_;
  const VectorWeight *frequencies_ = nullptr, *scale_ = nullptr, *bias_ = nullptr;
  std::vector<Layer> layers_;
};

// Each token is one large patch.
class Gemma4Unified final : public Gemma4 {
 public:
  explicit Gemma4Unified(Reader& reader) : Gemma4(reader) {
    constexpr float kEps = 1e-5F;
    if (is_bidirectional(reader.text)) shape_.attention = ImageAttention::kBidirectional;
    WeightSet& weights = reader.weights;
    patching_ = {patching_.token_side(), 1};
    if (patching_.values() != patching_.width())
      refuse(reader.settings.path(), "patches of {} pixels are not supported", patching_.size);
    const int hidden = step_shape_.hidden_size =
        reader.settings.size({"vision.embedding_length", "vision_config.mm_embed_dim"}, 3840);

    const Name root{"v.", reader.root}, dense = root + Name{"patch_embd", "patch_dense"};
    const Name first_norm = root + Name{"patch_norm.1", "patch_ln1"};
    const int values = patching_.values();
    const auto by_pixel = [&](const Name& name, const std::vector<int64_t>& shape) {
      return Reader::as_cut(weights.read_array(name, shape), patching_,
                            reader.is_gguf() ? ChannelOrder::kFirst : ChannelOrder::kLast);
    };
    pixel_norm_ = {weights.learned(by_pixel(first_norm + ".weight", {values})),
                   weights.learned(by_pixel(first_norm + ".bias", {values})), kEps};
    embedding_ = {reader.matrix(values, by_pixel(dense + ".weight", {hidden, values})),
                  weights.vector({{dense + ".bias", hidden}})};
    patch_norm_ = reader.layer_norm(root + Name{"patch_norm.2", "patch_ln2"}, hidden, kEps);
    position_norm_ = reader.layer_norm(root + Name{"patch_norm.3", "pos_norm"}, hidden, kEps);
    read_positions(reader, root + Name{"position_embd.weight", "pos_embedding"}, !reader.is_gguf());
    const std::string embedder = "model.embed_vision.";
    const std::string nested = embedder + "multimodal_embedder.";
    read_projection(reader, weights.has_any({"", nested}) ? nested : embedder);
    reader.refuse_leftovers({reader.root, embedder});
    finish(reader, {{0, 0, 0}, {1, 1, 1}});
  }

 private:
  void forward(Step& s, const Pass& pass) const override {
    const auto normalise = [&](Tensor x, const LayerNormWeight& norm) {
      s.device().run(LayerNormOp{.x = x, .norm = norm.on_device(), .in_place = true});
      return x;
    };
    const Tensor x = embed_patches(s, normalise(pass.pixels, pixel_norm_), embedding_);
    add_positions(s, normalise(x, patch_norm_), pass);
    project(s, normalise(x, position_norm_), pass.out);
  }

  LayerNormWeight pixel_norm_, patch_norm_, position_norm_;
  Linear embedding_;
};

}  // namespace

std::unique_ptr<VisionModel> read_gemma4(Reader& reader) {
  return std::make_unique<Gemma4Transformer>(reader);
}

std::unique_ptr<VisionModel> read_gemma4_unified(Reader& reader) {
  return std::make_unique<Gemma4Unified>(reader);
}

}  // namespace tessera::vision
