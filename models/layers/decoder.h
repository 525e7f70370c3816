// The usual ends of a family: an embedding before its layers, and a norm and an LM head after them.
#pragma once

#include <string>

#include "models/family.h"

namespace tessera {

class Decoder : public Family {
 public:
  const ModelShape& shape() const override { return shape_; }
  TokenTables token_tables() const override { return {embedding_, output_, embedding_scale_}; }
  NormWeight output_norm() const override { return output_norm_; }

  Tensor embed(Step& s) const override;
  Tensor logits(Step& s, Tensor x) const override;

 protected:
  explicit Decoder(ModelShape shape = {}) : shape_(std::move(shape)) {}

  // The first weights to be read, and the last. `name` is the embedding's in safetensors.
  void read_embedding(WeightSet& weights, std::string name, float scale = 1);
  void read_head(const Settings& settings, WeightSet& weights, NormWeight norm,
                 bool tied_by_default);

  ModelShape shape_;

 private:
  Name embedding_name_;
  float embedding_scale_ = 1;
  const MatrixWeight* embedding_ = nullptr;
  NormWeight output_norm_;
  const MatrixWeight* output_ = nullptr;
};

// Like {"blk.3", "model.layers.3"}, where `root` is "model.".
Name layer_prefix(const std::string& root, int index);

// A tensor's name, from that of its layer or block.
Name within(const Name& prefix, const std::string& gguf, const std::string& safetensors);

// Reads RMSNorms with one epsilon.
struct NormReader {
  WeightSet& weights;
  float eps;

  NormWeight operator()(const Name& name, int size) const {
    return {weights.vector({{name, size}}), eps};
  }
};

NormReader norm_reader(const Settings& settings, WeightSet& weights,
                       const char* eps_key = "rms_norm_eps");

// A convolution's [column, tap] weights, which safetensors give a further axis between the two.
std::vector<float> read_taps(WeightSet& weights, const Name& name, int columns, int taps);

// Refuses any other value of `key`.
void require_size(const Settings& settings, const Name& key, int size);

// Whether config.json's layer_types give a layer a sliding window. Empty if there are none.
std::optional<bool> has_window(const Settings& settings, int layer);

// read_heads(), where GGUF gives no KV heads to the layers without attention.
HeadShape read_hybrid_heads(const Settings& settings);

// Skips the MTP layer that GLM stores after a model's own `layers`.
void skip_mtp_layer(const Settings& settings, WeightSet& weights, int layers);

}  // namespace tessera
