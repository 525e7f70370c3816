// The rows of a forward pass that belong to images, and their way into the residual stream.
#pragma once

#include <memory>
#include <span>

#include "kernels/device/port.h"
#include "runtime/vision/image_embeddings.h"

namespace tessera {

// Consecutive rows of a pass. The device may read `image` until the pass has ended.
struct ImageRows {
  int row = 0;
  int count = 0;
  int first_token = 0;  // Of the image.
  std::shared_ptr<const EncodedImage> image;
};

class ImageWriter {
 public:
  // `spare` is device memory that no layer leaves anything in, for at least one row.
  ImageWriter(Device& device, Tensor spare)
      : device_(device), port_(device.open_port()), spare_(spare) {}

  void embed(std::span<const ImageRows> images, Tensor x);
  // Adds the deepstack level that follows so many `layers`.
  void add_deepstack(std::span<const ImageRows> images, int layers, Tensor x);

 private:
  void copy(const EncodedImage& image, int level, int first_token, Tensor to);

  Device& device_;
  std::unique_ptr<Port> port_;
  Tensor spare_;
};

}  // namespace tessera
