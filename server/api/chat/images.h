// A conversation's images, on their way from its parts to the tokens of its prompt.
#pragma once

#include <exception>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "models/vision/vision_model.h"
#include "server/api/json.h"
#include "server/served_model.h"

namespace tessera {

// Images of tools whose headers were sound, but which did not decode.
struct DamagedImages : std::exception {
  std::map<size_t, std::string> notes;  // By the image's index.
};

// It refers to the request's body.
class ChatImages {
 public:
  explicit ChatImages(const ServedModel& model) : model_(&model) {}

  bool supported() const { return model_->images != nullptr; }
  bool empty() const { return images_.size() == left_out_; }
  // Gives the image's reference. It reads only the file's header. Throws ApiError.
  std::string add(const Field& part);
  // The same for a tool's image, which the client cannot take back: it gives a note in place of
  // one that is unreadable.
  std::string add_or_note(const Field& part);
  void leave_out(const DamagedImages& damaged, Json& messages);

  // Whether the template has written a marker for each image.
  bool all_marked(const MarkedText& prompt) const;

  // `order` tells which image each marker stands for. Throws ApiError and TextTooLong.
  std::vector<Token> tokenize(const MarkedText& prompt, std::span<const size_t> order,
                              size_t give_up_above) const;
  // Decodes those that the encoder has not seen under this salt, given what tokenize() made.
  // Throws ApiError and DamagedImages.
  std::vector<PromptImage> open(std::span<const Token> tokens, std::span<const size_t> order,
                                const std::string& salt) const;

 private:
  struct Entry {
    Field part;
    std::shared_ptr<const std::string> file;
    int64_t pixels = 0;
    ImageLayout layout;
    bool from_tool = false;
  };

  MarkedText lay_out(const MarkedText& prompt, std::span<const size_t> order) const;
  Token placeholder() const;
  std::shared_ptr<ImageEmbeddings> open(const Entry& image, const Digest& digest) const;

  const ServedModel* model_;
  std::vector<Entry> images_;
  size_t left_out_ = 0;  // Of those.
  int64_t pixels_ = 0;
};

}  // namespace tessera
