// A vision encoder with its projector: from pixels to rows of a text model's residual stream.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "kernels/device/device.h"
#include "media/image.h"
#include "weights/model_files.h"

namespace tessera {

// Where the text model lets the tokens of a tile see each other.
enum class ImageAttention : uint8_t { kCausal, kBidirectional, kBidirectionalInWindows };

struct VisionShape {
  std::string family;
  std::string marker;  // What the chat template writes for an image. Its ImageLayout replaces that.
  std::string token;   // The special token that holds the place of each embedding.
  int hidden_size = 0;  // The text model's.
  // A token has so many further embeddings, which are added to the results of the first layers.
  int deepstack = 0;
  int max_tokens = 0;  // Of one image.
  int max_tile_tokens = 0;
  ImageAttention attention = ImageAttention::kCausal;
  int64_t parameters = 0;

  int row_width() const { return hidden_size * (1 + deepstack); }
};

// How an image appears in a prompt. Most models make one tile of it.
struct ImageLayout {
  struct Tile {
    std::string before;  // Text, which may have special tokens.
    int tokens = 0;
    int columns = 0;  // As in ImageRange.
  };

  std::vector<Tile> tiles;
  std::string after;
};

// An image that is resized and cut up, in the order in which its encoder reads it.
struct Patches {
  ImageSize size;  // Of each tile, in pixels.
  int tiles = 1;
  std::vector<uint8_t> pixels;
};

// --image-min-tokens and --image-max-tokens, for models that keep an image's shape. 0: the default.
struct ImageTokenLimits {
  int min = 0;
  int max = 0;
};

class VisionModel {
 public:
  virtual ~VisionModel() = default;

  // Any thread may call these three.
  virtual const VisionShape& shape() const = 0;
  virtual ImageLayout layout(ImageSize size) const = 0;  // Throws if the model refuses the size.
  virtual Patches prepare(const Image& image) const = 0;

  virtual size_t device_bytes(Device& device) const = 0;  // Weights and workspace.
  // The device must outlive the model. The files are not needed afterwards.
  virtual void load(Device& device, int threads) = 0;
  // Enqueues the encoder. The result has a row of row_width() for each token of each tile, and
  // lasts until the next call.
  virtual Tensor encode(const Patches& patches) = 0;
};

// Whether these files hold a vision encoder that tessera has.
bool has_vision_model(const ModelFiles& files);

// `vision` is a projector's GGUF file, or else the same safetensors as `text`. Refuses an encoder
// that is unknown, or does not fit the text model.
std::unique_ptr<VisionModel> read_vision_model(const ModelFiles& vision, const ModelFiles& text,
                                               ImageTokenLimits limits);

}  // namespace tessera
