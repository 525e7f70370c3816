// Reads a vision encoder's settings and weights, from a projector's GGUF file or a model's folder.
#pragma once

#include <deque>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "media/resize.h"
#include "models/layers/encoder.h"
#include "models/vision/patches.h"
#include "models/vision/vision_model.h"

namespace tessera::vision {

inline Name operator+(const Name& prefix, const Name& rest) {
  return {prefix.gguf + rest.gguf, prefix.safetensors + rest.safetensors};
}
inline Name operator+(const Name& prefix, const std::string& rest) {
  return prefix + Name{rest, rest};
}

// Of a layer's tensors, where a folder has `layers` before the layer's number.
Name layer_prefix(const std::string& layers, int layer);

// What comes before `ending` in the name of a tensor, if any has it.
std::optional<std::string> find_prefix(const ModelFiles& files, std::string_view ending);

struct TowerWeights {
  WeightSet set;
  std::deque<std::vector<float>> rearranged;  // Matrices that no file holds, until they load.
};

// The sizes of a vision transformer.
struct TowerSizes {
  int hidden = 0;
  int intermediate = 0;
  int layers = 0;
  int heads = 0;
};

enum class ChannelOrder : uint8_t { kFirst, kLast };

class Reader {
 public:
  // In a folder, the names of the encoder's tensors begin with `own_root`.
  Reader(const ModelFiles& vision, const ModelFiles& text_files, std::string own_root,
         ImageTokenLimits token_limits);

  bool is_gguf() const { return settings.format() == FileFormat::kGguf; }
  int text_hidden_size() const { return text.size({"embedding_length", "hidden_size"}); }

  // Settings.

  TowerSizes sizes(TowerSizes defaults) const;
  Encoder encoder(const TowerSizes& sizes, const char* activation_key) const;
  Patching patching(const Name& merge_key, Patching defaults) const;
  float eps(const char* key) const;
  const VectorWeight* rope_frequencies(const Encoder& encoder, double theta);
  int max_tokens(int otherwise) const;  // Of an image, as the flags have it.

  // The image processor's. A GGUF file has only its mean and deviation.

  int processor_size(const char* pointer, int otherwise) const;
  bool processor_flag(const char* key, bool otherwise) const;
  ResizeFilter filter(ResizeFilter otherwise) const;
  std::vector<float> per_channel(const char* key, float otherwise) const;

  // Weights. The names of modules come without ".weight" and ".bias".

  const MatrixWeight* matrix(int inputs, const Part& part);
  const MatrixWeight* matrix(int inputs, std::vector<float> values);
  Linear linear(int inputs, const std::vector<Part>& modules);
  LayerNormWeight layer_norm(const Name& module, int size, float eps);
  float scalar(const Name& name);
  // Rows of a patch's values, as they are stored, laid out as Patching::cut() gives pixels.
  static std::vector<float> as_cut(std::span<const float> rows, Patching patching,
                                   ChannelOrder order);
  // Refuses the tensors under these prefixes of a folder, and those of a GGUF file's encoder, that
  // nobody has asked for.
  void refuse_leftovers(const std::vector<std::string>& prefixes);

  const Settings settings, text;
  const std::string root;
  const ImageTokenLimits limits;
  const std::shared_ptr<TowerWeights> owned;
  WeightSet& weights;

 private:
  const nlohmann::json* processor_value(const std::string& pointer) const;

  std::shared_ptr<const nlohmann::json> processor_;
};

}  // namespace tessera::vision
