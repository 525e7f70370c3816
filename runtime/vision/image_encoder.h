// What the server and the scheduler see of a vision encoder.
#pragma once

#include <functional>
#include <memory>

#include "kvcache/digest.h"
#include "models/vision/vision_model.h"

namespace tessera {

class ImageEmbeddings;

class ImageEncoder {
 public:
  virtual ~ImageEncoder() = default;

  // Any thread may call these.
  virtual const VisionShape& shape() const = 0;
  virtual ImageLayout layout(ImageSize size) const = 0;
  // The embeddings of the image that this digest names. They are computed only if the engine
  // needs them. Unless the image is known to decode, this calls `decode`, and throws what it
  // throws. It may also keep `decode`, and call it later on another thread.
  virtual std::shared_ptr<ImageEmbeddings> open(const Digest& digest,
                                                std::function<Image()> decode) = 0;
};

}  // namespace tessera
