// Nemotron-H and Nemotron 3. With N for RMSNorm, a layer is x += f(N(x)) for just one of
//
//   Mamba-2
//   attention without RoPE
//   an FFN without a gate: Wdown max(Wup h, 0)^2
//   an MoE of such FFNs, which routes by sigmoid scores, beside a shared one
#include <variant>

#include "models/layers/attention.h"
#include "models/layers/decoder.h"
#include "models/layers/ffn.h"
#include "models/layers/mamba.h"

namespace tessera {
namespace {

struct UngatedFfn {
  const MatrixWeight* up = nullptr;
  const MatrixWeight* down = nullptr;
  std::optional<Moe> moe;  // With it, up and down are the shared expert.

  void run(Step& s, const Normed& h, Tensor x) const {
    s.device().run(RmsNormOp{h});
    const Tensor raised = s.project(h.workspace, *up, s.new_projection(up->loaded->rows()));
    const Activations hidden = s.new_activations(raised.cols);
    s.device().run(SquaredReluOp{raised, hidden});
    if (moe) run_moe(s, already_normed(h.workspace), *moe, x, Write::kAdd);
    s.add_projection(x, hidden, *down);
  }
};

struct Layer {
  NormWeight norm;
  std::variant<MambaMixer::Weights, SelfAttention, UngatedFfn> mixer;
};

// The published configs list the kinds of layer in a string, and transformers 5 saves a list.
int count_layers(const Settings& settings) {
  const Name count{"block_count", "num_hidden_layers"};
  if (settings.has(count) || settings.format() == FileFormat::kGguf)
    return settings.size(count) - settings.count({"nextn_predict_layers", ""}, 0);
  return static_cast<int>(settings.texts({"", "layers_block_type"}).size());
}

class NemotronH final : public Decoder {
 public:
  NemotronH(const Settings& settings, WeightSet& weights, const AttentionReader& attention)
      : Decoder(attention.describe("nemotron-h")), mamba_(settings, weights.shard(), shape_) {
    const int width = shape_.hidden_size, layers = count_layers(settings);
    if (layers <= 0) settings.reject({"block_count", "layers_block_type"}, "leaves no layers");
    const NormReader norm = norm_reader(settings, weights, "layer_norm_epsilon");
    const std::string root = weights.has_any({"", "backbone."}) ? "backbone." : "model.";
    const Name singular{"", root + "embedding.weight"};

    read_embedding(weights,
                   weights.has(singular) ? singular.safetensors : root + "embeddings.weight");
    for (int index = 0; index < layers; ++index) {
      weights.begin_layer(index);
      const Name prefix = layer_prefix(root, index), block = within(prefix, "", "mixer");
      Layer& w = layers_.emplace_back();
      w.norm = norm(within(prefix, "attn_norm.weight", "norm.weight"), width);
      if (weights.has(within(block, "ssm_in.weight", "in_proj.weight"))) {
        w.mixer = mamba_.read(weights, block, norm.eps);
        shape_.layers.push_back(mamba_.layer_shape());
      } else if (weights.has(within(block, "attn_output.weight", "o_proj.weight"))) {
        w.mixer = attention.read(block, width);
        shape_.layers.emplace_back();
      } else {
        w.mixer = read_ffn(settings, weights, block);
        shape_.layers.push_back({.attention = std::nullopt});
      }
    }
    read_head(settings, weights, norm({"output_norm.weight", root + "norm_f.weight"}, width),
              settings.format() == FileFormat::kGguf);
    weights.skip_all({"", "mtp."});
    skip_mtp_layer(settings, weights, layers);
  }

  Tensor layer(Step& s, int index, Tensor x) const override {
    const Layer& w = layers_[index];
    const Normed h = s.rms_norm(x, w.norm);
    if (const auto* mamba = std::get_if<MambaMixer::Weights>(&w.mixer))
      mamba_.mix(s, h, *mamba, x);
    else if (const auto* attention = std::get_if<SelfAttention>(&w.mixer))
      attention->attend(s, s.project(h, *attention->qkv), x);
    else
      std::get<UngatedFfn>(w.mixer).run(s, h, x);
    return x;
  }

 private:
  UngatedFfn read_ffn(const Settings& settings, WeightSet& weights, const Name& block) {
    UngatedFfn w;
    if (!is_dense_ffn(weights, block)) {
      const ExpertKeys keys{.count = {"expert_count", "n_routed_experts"}};
      const ExpertShape experts = read_expert_shape(settings, shape_.hidden_size, keys);
      if (experts.intermediate_size % 2 != 0) settings.reject(keys.intermediate_size, "is odd");
      w.moe = {read_sigmoid_router(settings, weights, block, experts),
               read_ungated_experts(weights, within(block, "", "experts"), experts)};
    }
    const auto name = [&](const std::string& part) {
      return w.moe ? within(block, "ffn_" + part + "_shexp.weight",
                            "shared_experts." + part + "_proj.weight")
                   : within(block, "ffn_" + part + ".weight", part + "_proj.weight");
    };
    const int width = weights.rows_of(name("up"));  // It may differ between layers.
    w.up = weights.matrix(shape_.hidden_size, {{name("up"), width}});
    w.down = weights.matrix(width, {{name("down"), shape_.hidden_size}});
    weights.shard_ffn(w.up, w.down);
    shape_.projection_width = std::max(shape_.projection_width, width);
    shape_.activation_width = std::max(shape_.activation_width, width);
    return w;
  }

  MambaMixer mamba_;
  std::vector<Layer> layers_;
};

}  // namespace

std::unique_ptr<Family> read_nemotron_h(const Settings& settings, WeightSet& weights) {
  refuse_rope_flags(settings);
  require_activation(settings, "mlp_hidden_act", "relu2");
  if (const Name latent{"moe_latent_size", "moe_latent_size"}; settings.count(latent, 0) > 0)
    settings.reject(latent, "asks for experts in a latent space, which are not supported");
  const AttentionReader attention{
      weights, read_hybrid_heads(settings), settings.size({"embedding_length", "hidden_size"}),
      Rope{.context = settings.size({"context_length", "max_position_embeddings"})}};
  return std::make_unique<NemotronH>(settings, weights, attention);
}

}  // namespace tessera
