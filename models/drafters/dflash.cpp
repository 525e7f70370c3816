#include "models/drafters/dflash.h"

#include <algorithm>
#include <optional>

#include "models/drafters/target.h"
#include "models/drafters/transitions.h"
#include "models/drafters/vocabulary.h"
#include "models/llama/layer.h"
#include "weights/file.h"

namespace tessera {
namespace {

constexpr llama::Variant kVariant{.family = "dflash", .head_norms = true, .head_size = 128};

// The kernels of a sublayer's two convolutions: a fixed base, and deltas that its input gives.
struct Convolutions {
  const VectorWeight* base = nullptr;  // [side, tap, column]
  const MatrixWeight* deltas = nullptr;
};

struct Layer {
  llama::Layer weights;
  Convolutions attention, ffn;
};

// z-lab's configs list the layers whose outputs are read.
std::vector<int> read_dflash_taps(const Settings& settings, const Family& target) {
  require_same(settings, {"embedding_length", "hidden_size"}, target.shape().hidden_size);
  require_same(settings, {"", "num_target_layers"}, target.shape().layer_count());
  const Name inputs{"target_layers", "aux_hidden_state_layer_ids"};
  if (settings.format() == FileFormat::kGguf || settings.has(inputs))
    return read_taps(settings, target, inputs, 0);
  return read_taps(settings, target, {"", "target_layer_ids"}, 1);
}

int read_window(const Settings& layer) {
  const bool slides = layer.format() == FileFormat::kGguf
                          ? layer.flag({"attention.sliding_window_pattern", ""}, true)
                          : layer.text({"", "layer_types"}, "") == "sliding_attention";
  return slides ? layer.count({"attention.sliding_window", "sliding_window"}, 0) : 0;
}

// Unless the settings say, sliding layers were trained causally and the others not.
DraftMask read_mask(const Settings& settings, bool slides) {
  const bool usually = slides && !settings.flag({"", "sliding_window_non_causal"},
                                                settings.architecture() == "dflash2");
  const bool causal =
      settings.flag({"attention.causal", "is_causal"}, settings.flag({"", "causal"}, usually));
  return causal ? DraftMask::kCausal : DraftMask::kBidirectional;
}

class DFlash final : public Family {
 public:
  DFlash(const Settings& settings, WeightSet& weights, const Family& target,
         const std::vector<int>& taps, const llama::Reader& read, bool as_dspark)
      : shape_(read.describe()),
        vocabulary_(settings, weights, target, shape_),
        transitions_(settings, weights, vocabulary_.size(), shape_) {
    const int width = shape_.hidden_size, tapped = width * static_cast<int>(taps.size());
    const std::string root = drafter_root(weights);
    shape_.reads_hidden = true;
    shape_.branch_width = width;
    shape_.activation_width = std::max(shape_.activation_width, tapped);
    shape_.role = read_role(settings, as_dspark || transitions_.is_markov());
    shape_.role.taps = taps;

    join_ = weights.precise_matrix(tapped, {{{"fc.weight", root + "fc.weight"}, width}});
    context_norm_ = read.norm({"enc.output_norm.weight", root + "hidden_norm.weight"}, width);
    read_convolution_shape(settings);
    const HeadShape heads = shape_.attention.front();
    shape_.attention.clear();
    for (int index = 0; index < read.layers(); ++index) {
      const Name prefix{fmt::format("blk.{}", index), fmt::format("{}layers.{}", root, index)};
      add_attention(settings.of_layer(index), heads);
      layers_.push_back({read.layer(prefix, width),
                         read_convolutions(weights, prefix, {"attn", "attention"}),
                         read_convolutions(weights, prefix, {"ffn", "mlp"})});
    }

    output_norm_ = read.norm({"output_norm.weight", root + "norm.weight"}, width);
    std::vector<float> scaled = output_norm_.weight->values;
    const auto scale =
        static_cast<float>(settings.positive({"logit_scale", "output_multiplier"}, 1));
    for (float& weight : scaled) weight *= scale;
    logits_norm_ = {weights.constant(std::move(scaled)), output_norm_.eps};
    if (const Name cap{"final_logit_softcapping", "final_logit_softcapping"}; settings.has(cap))
      logit_cap_ = static_cast<float>(settings.positive(cap));
  }

  const ModelShape& shape() const override { return shape_; }

  // While it follows the target, the residual stream is c before its norm, and no layer adds to it.
  Tensor embed(Step& s) const override {
    if (!follows(s)) return vocabulary_.embed(s);
    return s.project(s.target_hidden(), *join_, s.new_residual(shape_.hidden_size));
  }

  Tensor layer(Step& s, int index, Tensor x) const override {
    const llama::Layer& w = layers_[index].weights;
    if (follows(s)) {
      s.rotate_and_cache(s.project(s.rms_norm(x, context_norm_), *w.qkv), w.heads);
      return x;
    }
    const Normed for_attention = enter(s, x, w.attention_norm, layers_[index].attention);
    const Activations heads =
        s.rotate_and_attend(s.project(for_attention, *w.qkv), w.heads, w.attention);
    leave(s, x, heads, *w.attention_out, layers_[index].attention);
    const Normed for_ffn = enter(s, x, w.ffn_norm, layers_[index].ffn);
    leave(s, x, s.gated_linear(for_ffn, *w.gate_up), *w.down, layers_[index].ffn);
    return x;
  }

  Tensor logits(Step& s, Tensor x) const override {
    const Tensor logits = vocabulary_.logits(s, s.rms_norm(x, logits_norm_));
    if (logit_cap_) s.soft_cap(logits, *logit_cap_);
    transitions_.prepare(s, x, output_norm_, logits);
    return logits;
  }

  Tensor draft_logits(Step& s, Tensor logits, int first) const override {
    transitions_.add_scores(s, logits, first);
    return vocabulary_.by_token(s, logits);
  }

 private:
  static bool follows(const Step& s) { return s.target_hidden().data != nullptr; }

  DrafterRole read_role(const Settings& settings, bool dspark) const {
    const Name block{"block_size", "block_size"};
    const Name mask{"tokenizer.ggml.mask_token_id", "mask_token_id"};
    const int first = settings.flag({"sample_from_anchor", "sample_from_anchor"}, dspark) ? 0 : 1;
    const DrafterRole role{.name = dspark                   ? "DSpark"
                                   : transitions_.selects() ? "DFlash2"
                                                            : "DFlash",
                           .block_drafts = settings.size(block) - first,
                           .mask_token = settings.count(mask, shape_.vocab),
                           .first_draft_row = first};
    if (role.block_drafts == 0) settings.reject(block, "leaves no row for a draft");
    if (role.mask_token >= shape_.vocab)
      settings.reject(mask, "must name one of the model's tokens");
    return role;
  }

  void add_attention(const Settings& layer, HeadShape heads) {
    heads.window = read_window(layer);
    if (std::ranges::count(shape_.attention, heads) == 0)
      shape_.role.masks.push_back(read_mask(layer, heads.window > 0));
    shape_.layers.push_back({.attention = shape_.add_attention(heads)});
  }

  // DFlash2's convolutions.

  void read_convolution_shape(const Settings& settings) {
    const Name size{"conv_kernel_size", "conv_kernel_size"};
    const Name group{"conv_group_size", "conv_group_size"};
    kernel_size_ = settings.count(size, 0);
    if (kernel_size_ == 0) return;
    if (kernel_size_ > kMaxDrafts) settings.reject(size, "is longer than a block");
    if (shape_.hidden_size % settings.size(group) != 0)
      settings.reject(group, "does not divide the hidden size");
    side_width_ = kernel_size_ * (shape_.hidden_size / settings.size(group));
    deltas_ = shape_.add_tensor_workspace(2 * side_width_);
  }

  Convolutions read_convolutions(WeightSet& weights, const Name& prefix, const Name& own) const {
    if (kernel_size_ == 0) return {};
    const auto name = [&](const char* gguf, const char* safetensors) {
      return Name{fmt::format("{}.{}_conv_{}", prefix.gguf, own.gguf, gguf),
                  fmt::format("{}.{}_conv.{}", prefix.safetensors, own.safetensors, safetensors)};
    };
    const int width = shape_.hidden_size;
    return {weights.array(name("base", "base_kernel"), {2, kernel_size_, width}),
            weights.matrix(width, {{name("proj.weight", "kernel_projection.weight"),
                                    int64_t{2} * side_width_}})};
  }

  void convolve(Step& s, const Convolutions& w, int side, Tensor x, Norm norm, Tensor out) const {
    const Slice deltas =
        columns(s.tensor(deltas_, 2 * side_width_), side * side_width_, side_width_);
    s.device().run(BlockConvolutionOp{x, norm, kernel_size_,
                                      address_of(w.base) + side * kernel_size_ * x.cols, deltas,
                                      s.batch(), out, side == 0 ? Write::kStore : Write::kAdd});
  }

  // A sublayer's input.
  Normed enter(Step& s, Tensor x, const NormWeight& norm, const Convolutions& w) const {
    if (kernel_size_ == 0) return s.rms_norm(x, norm);
    s.project(s.rms_norm(x, norm), *w.deltas, s.tensor(deltas_, 2 * side_width_));
    const Tensor convolved = s.new_branch(x.cols);
    convolve(s, w, 0, x, norm.on_device(), convolved);
    return s.rms_norm(convolved, {});
  }

  // Adds its result to x.
  void leave(Step& s, Tensor x, Activations h, const MatrixWeight& out,
             const Convolutions& w) const {
    if (kernel_size_ == 0) return s.add_projection(x, h, out);
    convolve(s, w, 1, s.project(h, out), {}, x);
  }

  ModelShape shape_;
  DraftVocabulary vocabulary_;
  Transitions transitions_;
  const MatrixWeight* join_ = nullptr;
  NormWeight context_norm_;
  std::vector<Layer> layers_;
  NormWeight output_norm_;
  NormWeight logits_norm_;  // The same, times the logits' scale.
  std::optional<float> logit_cap_;

  int kernel_size_ = 0;  // Of the convolutions; 0 if there are none.
  int side_width_ = 0;   // The deltas of one.
  WorkspaceId deltas_;
};

}  // namespace

std::unique_ptr<Family> read_dflash(const Settings& settings, WeightSet& weights,
                                    const Family& target, bool as_dspark) {
  const std::vector<int> taps = read_dflash_taps(settings, target);
  return std::make_unique<DFlash>(settings, weights, target, taps,
                                  llama::Reader(settings, weights, kVariant), as_dspark);
}

}  // namespace tessera
