#include "server/api/chat/images.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <utility>

#include "media/decode/decode.h"
#include "runtime/vision/image_encoder.h"
#include "server/api/chat/image_file.h"
#include "server/api/chat/image_references.h"
#include "server/api_error.h"
#include "server/limits.h"

namespace tessera {
namespace {

// Gives `text` with `replace` called in place of each `word`, and told whether a client wrote it.
template <class Replace>
MarkedText replace_all(const MarkedText& text, std::string_view word, Replace replace) {
  MarkedText result;
  size_t done = 0;
  for (size_t at = 0; (at = text.str().find(word, done)) != std::string::npos;
       done = at + word.size()) {
    result.append(text.slice(done, at));
    replace(text.strongest_mark(at, at + word.size()) != Mark::kNone, result);
  }
  result.append(text.slice(done, text.size()));
  return result;
}

// Resizing to a square widens a narrow image before it shortens it, so that counts as wide.
int64_t pixels_in_memory(ImageSize size) {
  constexpr int kWidestSquare = 1024;
  return int64_t{std::max(size.width, kWidestSquare)} * size.height;
}

// Without the field's name, which changes as a client trims its history.
std::string note_of(const ApiError& error) {
  std::string_view fault = error.what();
  if (const std::string name = fmt::format("'{}' ", error.param()); fault.starts_with(name))
    fault.remove_prefix(name.size());
  return fmt::format("[An image is left out: it {}]", fault);
}

// A small file can hold very many pixels, so only a few large images are in memory at once.
std::unique_lock<std::mutex> decoding_lane(int64_t pixels) {
  static std::array<std::mutex, kMaxLargeDecodings> lanes;
  static std::atomic<size_t> next = 0;
  if (pixels <= kLargeImagePixels) return {};
  return std::unique_lock(lanes[next++ % lanes.size()]);
}

}  // namespace

std::string ChatImages::add(const Field& part) {
  if (images_.size() == kMaxImages)
    part.refuse(fmt::format("is over a request's limit of {} images", kMaxImages),
                "too_many_images");
  Entry image{part, std::make_shared<std::string>(read_image_file(part))};
  try {
    const ImageSize size = read_image_size(*image.file);
    image.pixels = pixels_in_memory(size);
    if (int64_t{size.width} * size.height > kMaxImagePixels)
      part.refuse(fmt::format("has {} x {} pixels, and an image may have at most {}", size.width,
                              size.height, kMaxImagePixels),
                  "image_too_large");
    image.layout = model_->images->layout(size);
  } catch (const ImageError& error) {
    part.refuse(error.what(), "invalid_image");
  } catch (const std::invalid_argument& error) {
    part.refuse(fmt::format("does not suit this model: {}", error.what()), "invalid_image");
  }
  pixels_ += image.pixels;
  if (pixels_ > kMaxRequestPixels)
    part.refuse(fmt::format("is over a request's limit of {} pixels", kMaxRequestPixels),
                "too_many_images");
  images_.push_back(std::move(image));
  return image_reference(images_.size() - 1);
}

std::string ChatImages::add_or_note(const Field& part) try {
  std::string reference = add(part);
  images_.back().from_tool = true;
  return reference;
} catch (const ApiError& error) {
  if (error.code() == "too_many_images") throw;  // The request's fault, and not this image's.
  return note_of(error);
}

void ChatImages::leave_out(const DamagedImages& damaged, Json& messages) {
  for (Json& message : messages) replace_references(message["content"], damaged.notes);
  left_out_ += damaged.notes.size();
}

bool ChatImages::all_marked(const MarkedText& prompt) const {
  if (empty()) return true;
  size_t markers = 0;
  replace_all(prompt, model_->images->shape().marker,
              [&](bool from_client, MarkedText&) { markers += from_client ? 0 : 1; });
  return markers == images_.size() - left_out_;
}

// With one placeholder for each tile. Not every vocabulary has these two as control tokens.
MarkedText ChatImages::lay_out(const MarkedText& prompt, std::span<const size_t> order) const {
  const VisionShape& shape = model_->images->shape();
  const MarkedText safe = replace_all(prompt, shape.token, [&](bool from_client, MarkedText& text) {
    text.append(shape.token, from_client ? Mark::kLiteral : Mark::kNone);
  });
  return replace_all(safe, shape.marker, [&](bool from_client, MarkedText& text) {
    if (from_client || order.empty())
      return text.append(shape.marker, from_client ? Mark::kLiteral : Mark::kNone);
    const ImageLayout& layout = images_[order.front()].layout;
    order = order.subspan(1);
    for (const ImageLayout::Tile& tile : layout.tiles) text.append(tile.before + shape.token);
    text.append(layout.after);
  });
}

Token ChatImages::placeholder() const {
  const std::string& spelling = model_->images->shape().token;
  const std::vector<Token> tokens = model_->tokenizer.encode(spelling, {.continues = true});
  if (tokens.size() != 1)
    throw ApiError(500, fmt::format("The model's vocabulary lacks {}, for images.", spelling));
  return tokens.front();
}

std::vector<Token> ChatImages::tokenize(const MarkedText& prompt, std::span<const size_t> order,
                                        size_t give_up_above) const {
  if (!supported()) return model_->tokenizer.encode_chat(prompt, give_up_above);
  std::vector<Token> brief = model_->tokenizer.encode_chat(lay_out(prompt, order), give_up_above);
  if (order.empty()) return brief;
  const Token image_token = placeholder();
  std::vector<int> lengths;
  for (const size_t index : order)
    for (const ImageLayout::Tile& tile : images_[index].layout.tiles)
      lengths.push_back(tile.tokens);
  if (std::ranges::count(brief, image_token) != std::ssize(lengths))
    images_.front().part.refuse("has no place of its own in the model's chat template");
  std::vector<Token> tokens;
  auto length = lengths.begin();
  for (const Token token : brief)
    tokens.insert(tokens.end(), token == image_token ? *length++ : 1, token);
  return tokens;
}

std::vector<PromptImage> ChatImages::open(std::span<const Token> tokens,
                                          std::span<const size_t> order,
                                          const std::string& salt) const {
  std::vector<PromptImage> ranges;
  DamagedImages damaged;
  auto next = tokens.begin();
  for (const size_t index : order) {
    const Entry& image = images_[index];
    // Salted, or the encoder's speed would show what another tenant has sent.
    const Digest digest = sha256({bytes_of(salt), bytes_of(*image.file)});
    std::shared_ptr<ImageEmbeddings> embeddings;
    try {
      embeddings = open(image, digest);
    } catch (const ApiError& error) {
      if (!image.from_tool) throw;
      damaged.notes[index] = note_of(error);
    }
    const Token image_token = placeholder();
    int row = 0;
    for (const ImageLayout::Tile& tile : image.layout.tiles) {
      next = std::find(next, tokens.end(), image_token);
      const auto position = static_cast<int32_t>(next - tokens.begin());
      ranges.push_back({{position, tile.tokens, tile.columns}, digest, embeddings, row});
      next += tile.tokens;
      row += tile.tokens;
    }
  }
  if (!damaged.notes.empty()) throw DamagedImages(std::move(damaged));
  return ranges;
}

std::shared_ptr<ImageEmbeddings> ChatImages::open(const Entry& image, const Digest& digest) const
    try {
  const std::unique_lock lane = decoding_lane(image.pixels);
  return model_->images->open(digest, [file = image.file] { return decode_image(*file); });
} catch (const ImageError& error) {
  image.part.refuse(error.what(), "invalid_image");
}

}  // namespace tessera
