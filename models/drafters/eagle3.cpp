#include "models/drafters/eagle3.h"

#include <fmt/format.h>

#include <algorithm>

#include "models/drafters/target.h"
#include "models/drafters/vocabulary.h"
#include "models/llama/layer.h"

namespace tessera {
namespace {

// SpecForge's own section lists the layers whose outputs are read.
std::vector<int> read_eagle_taps(const Settings& settings, const Family& target) {
  const int layers = target.shape().layer_count();
  require_same(settings, {"embedding_length", "hidden_size"}, target.shape().hidden_size);
  const Name inputs{"target_layers", "eagle_aux_hidden_state_layer_ids"};
  const Name outputs{"", "eagle_config." + inputs.safetensors};
  if (!settings.has(inputs) && settings.has(outputs))
    return read_taps(settings, target, outputs, 1);
  return read_taps(settings, target, inputs, 0, {2, layers / 2, layers - 3});
}

class Eagle3 final : public Family {
 public:
  Eagle3(const Settings& settings, WeightSet& weights, const Family& target,
         const std::vector<int>& taps, const llama::Reader& read, const Name& prefix)
      : shape_(read.describe()),
        vocabulary_(settings, weights, target, shape_),
        layer_(read.layer(prefix, 2 * shape_.hidden_size)),
        norms_residual_(settings.flag({"norm_before_residual", "norm_before_residual"}, false)),
        norms_output_(settings.flag({"", "norm_output"}, false)) {
    const int width = shape_.hidden_size, tapped = width * static_cast<int>(taps.size());
    const std::string root = drafter_root(weights);
    shape_.reads_hidden = true;
    shape_.role = {.name = "EAGLE-3", .taps = taps};
    shape_.layers = {{.state_bytes = kept_hidden_bytes(width)}};
    shape_.branch_width = width;
    shape_.activation_width = std::max({shape_.activation_width, 2 * width, tapped});
    joined_ = shape_.add_tensor_workspace(2 * width);

    if (const Name all{"enc.output_norm.weight", root + "input_norm.weight"}; weights.has(all))
      taps_norm_ = read.norm(all, tapped);
    for (size_t i = 0; i < taps.size() && settings.flag({"", "fc_norm"}, false); ++i)
      tap_norms_.push_back(read.norm({"", fmt::format("{}fc_norm.{}.weight", root, i)}, width));
    join_ = weights.precise_matrix(tapped, {{{"fc.weight", root + "fc.weight"}, width}});
    hidden_norm_ = read.norm(
        {prefix.gguf + ".attn_norm_2.weight", prefix.safetensors + ".hidden_norm.weight"}, width);
    output_norm_ = read.norm({"output_norm.weight", root + "norm.weight"}, width);
  }

  const ModelShape& shape() const override { return shape_; }

  Tensor embed(Step& s) const override { return vocabulary_.embed(s); }

  Tensor layer(Step& s, int /*index*/, Tensor x) const override {
    const Tensor g = join_taps(s);
    const Tensor joined = s.tensor(joined_, 2 * x.cols);
    const Norm hidden_norm = hidden_norm_.on_device();
    Device& device = s.device();
    device.run(MtpInputOp{x,
                          layer_.attention_norm.on_device(),
                          g,
                          {},
                          norms_residual_ ? hidden_norm : Norm{},
                          s.batch(),
                          s.state(),
                          joined});
    if (g.data != nullptr) device.run(KeepHiddenOp{g, {}, s.batch(), s.state()});
    device.run(CopyColumnsOp{columns(joined, x.cols, x.cols), {}, x});
    if (!norms_residual_) device.run(CopyColumnsOp{x, hidden_norm, joined, x.cols});
    return layer_.run(s, s.project(joined, *layer_.qkv), x);
  }

  Tensor logits(Step& s, Tensor x) const override {
    const Norm norm = norms_output_ ? output_norm_.on_device() : Norm{};
    s.device().run(KeepHiddenOp{x, norm, s.batch(), s.state()});
    return vocabulary_.by_token(s, vocabulary_.logits(s, s.rms_norm(x, output_norm_)));
  }

 private:
  // g for the rows of the target's pass. Empty while it drafts.
  Tensor join_taps(Step& s) const {
    const Tensor taps = s.target_hidden();
    if (taps.data == nullptr) return {};
    const int width = shape_.hidden_size;
    for (int first = 0; const NormWeight& norm : tap_norms_) {
      s.device().run(CopyColumnsOp{columns(taps, first, width), norm.on_device(), taps, first});
      first += width;
    }
    return s.project(s.rms_norm(taps, taps_norm_), *join_, s.new_branch(width));
  }

  ModelShape shape_;
  DraftVocabulary vocabulary_;
  llama::Layer layer_;
  bool norms_residual_, norms_output_;
  NormWeight taps_norm_;               // Optional: of all taps together,
  std::vector<NormWeight> tap_norms_;  // or of each.
  const MatrixWeight* join_ = nullptr;
  NormWeight hidden_norm_, output_norm_;
  WorkspaceId joined_;
};

}  // namespace

std::unique_ptr<Family> read_eagle3(const Settings& settings, WeightSet& weights,
                                    const Family& target) {
  const std::vector<int> taps = read_eagle_taps(settings, target);
  const std::string root = drafter_root(weights);
  const Name prefix{"blk.0",
                    root + (weights.has_any({"", root + "midlayer."}) ? "midlayer" : "layers.0")};
  const llama::Variant variant{
      .family = "eagle3",
      .pairs = llama::rope_pairs(settings),
      .head_norms = weights.has(
          {"blk.0.attn_q_norm.weight", prefix.safetensors + ".self_attn.q_norm.weight"})};
  return std::make_unique<Eagle3>(settings, weights, target, taps,
                                  llama::Reader(settings, weights, variant), prefix);
}

}  // namespace tessera
