#include "models/layers/mamba.h"

#include <algorithm>
#include <cmath>

#include "kernels/linear_attention/mamba.h"
#include "models/layers/decoder.h"
#include "models/layers/ffn.h"
#include "weights/file.h"

namespace tessera {
namespace {

MambaShape read_shape(const Settings& settings) {
  require_size(settings, {"ssm.state_size", "ssm_state_size"}, kMambaStateSize);
  require_size(settings, {"ssm.conv_kernel", "conv_kernel"}, kMambaTaps);
  require_activation(settings, "mamba_hidden_act");
  if (const Name limits{"", "time_step_limit"}; settings.of_layer(0).count(limits, 0) > 0)
    settings.reject(limits, "does not start at 0, which is not supported");
  const Name heads{"ssm.time_step_rank", "mamba_num_heads"},
      size{"ssm.inner_size", "mamba_head_dim"};
  const Name groups{"ssm.group_count", "n_groups"};
  MambaShape shape{settings.size(heads), settings.size(size), settings.size(groups)};
  if (settings.format() == FileFormat::kGguf) shape.head_size /= shape.heads;
  if (shape.heads > 1 << 10) settings.reject(heads, "is too large");
  if (shape.head_size == 0 || shape.head_size % 4 != 0 || shape.head_size > 1 << 10)
    settings.reject(size, "must give heads of a multiple of 4 columns, up to 1024");
  if (shape.groups > kMaxMambaGroups) settings.reject(groups, "is too large");
  if (shape.heads % shape.groups != 0)
    settings.reject(groups, fmt::format("does not divide the {} heads", shape.heads));
  return shape;
}

}  // namespace

MambaMixer::MambaMixer(const Settings& settings, const Shard& shard, ModelShape& shape)
    : hidden_size_(shape.hidden_size),
      is_gguf_(settings.format() == FileFormat::kGguf),
      whole_(read_shape(settings)),
      groups_(shard.part(whole_.groups, whole_.width() / whole_.groups, "groups of Mamba heads")),
      own_{whole_.heads / whole_.groups * groups_.count, whole_.head_size, groups_.count},
      workspace_(shape.add_tensor_workspace(own_.workspace_width())) {
  shape.projection_width =
      std::max(shape.projection_width, own_.width() + own_.conv_width() + own_.heads);
  shape.activation_width = std::max(shape.activation_width, own_.width());
}

LayerShape MambaMixer::layer_shape() const {
  return {
      .attention = std::nullopt, .state_bytes = own_.state_bytes(), .log_bytes = own_.log_bytes()};
}

MambaMixer::Weights MambaMixer::read(WeightSet& weights, const Name& prefix, float eps) const {
  const int width = whole_.width(), conv_width = whole_.conv_width();
  const Columns heads = groups_.times(whole_.heads / whole_.groups),
                x = heads.times(whole_.head_size);
  const Columns b = groups_.times(kMambaStateSize).after(width);
  const Columns c = b.after(whole_.groups * kMambaStateSize);
  const auto name = [&](const std::string& gguf, const std::string& safetensors) {
    return within(prefix, "ssm_" + gguf, safetensors);
  };
  const auto own = [&](std::span<const float> all, const std::vector<Columns>& runs, int each = 1) {
    return weights.learned(select_rows(all, runs, each));
  };
  // GGUF gives some vectors as matrices of so many rows.
  const auto vector = [&](const Name& full_name, int size, int rows) {
    return is_gguf_ && weights.shape_of(full_name).size() == 2
               ? weights.read_array(full_name, {rows, size / rows})
               : weights.read_vector({full_name, size});
  };

  std::vector<float> rates = vector(name("a", "A_log"), whole_.heads, whole_.heads);
  if (!is_gguf_)
    for (float& rate : rates) rate = -std::exp(rate);
  const Name conv_bias = name("conv1d.bias", "conv1d.bias");
  const Weights w{
      .in = weights.matrix(
          hidden_size_, {{name("in.weight", "in_proj.weight"), width + conv_width + whole_.heads}}),
      .conv =
          own(read_taps(weights, name("conv1d.weight", "conv1d.weight"), conv_width, kMambaTaps),
              {x, b, c}, kMambaTaps),
      .conv_bias = own(weights.has(conv_bias) ? weights.read_vector({conv_bias, conv_width})
                                              : std::vector<float>(conv_width),
                       {x, b, c}),
      .step_bias = own(weights.read_vector({name("dt.bias", "dt_bias"), whole_.heads}), {heads}),
      .decay_rate = own(rates, {heads}),
      .skip = own(vector(name("d", "D"), whole_.heads, whole_.heads), {heads}),
      .norm = {own(vector(name("norm.weight", "norm.weight"), width, whole_.groups), {x}), eps},
      .out = weights.matrix(width, {{name("out.weight", "out_proj.weight"), hidden_size_}})};
  weights.shard_outputs(
      w.in, {x, x.after(width), b.after(width), c.after(width), heads.after(width + conv_width)});
  weights.shard_inputs(w.out, {x});
  return w;
}

void MambaMixer::mix(Step& s, const Normed& h, const Weights& w, Tensor x) const {
  const Tensor projected = s.project(h, *w.in);
  const Mamba layer{own_,
                    address_of(w.conv),
                    address_of(w.conv_bias),
                    address_of(w.step_bias),
                    address_of(w.decay_rate),
                    address_of(w.skip),
                    w.norm.on_device()};
  const Activations mixed = s.new_activations(own_.width());
  s.device().run(MambaOp{layer, projected, s.state(), s.batch(),
                         s.tensor(workspace_, own_.workspace_width()), mixed});
  if (s.output_is_needed()) s.add_projection(x, mixed, *w.out);
}

}  // namespace tessera
