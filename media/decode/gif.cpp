#include <gif_lib.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "media/decode/formats.h"

namespace tessera::media {
namespace {

// A file that has been read up to the pixels of its first frame.
class Gif {
 public:
  explicit Gif(std::string_view file) : rest_(file) {
    int error = 0;
    gif_.reset(DGifOpen(&rest_, read_bytes, &error));
    if (!gif_) fail(error);
    for (GifRecordType type = next_record(); type != IMAGE_DESC_RECORD_TYPE; type = next_record()) {
      if (type != EXTENSION_RECORD_TYPE) throw ImageError("it has no frame");
      read_extension();
    }
    check(DGifGetImageDesc(gif_.get()));
  }

  // Some encoders understate the screen's.
  ImageSize size() const {
    const GifImageDesc& frame = gif_->Image;
    return {std::max(gif_->SWidth, frame.Left + frame.Width),
            std::max(gif_->SHeight, frame.Top + frame.Height)};
  }

  Image decode() {
    using Pass = std::pair<int, int>;  // The first row, and the step.
    static constexpr Pass kInterlaced[] = {{0, 8}, {4, 8}, {2, 4}, {1, 2}}, kPlain[] = {{0, 1}};
    const GifImageDesc& frame = gif_->Image;
    const ColorMapObject* const palette =
        frame.ColorMap != nullptr ? frame.ColorMap : gif_->SColorMap;
    if (palette == nullptr || frame.Width == 0) throw ImageError("it has no palette or no pixels");
    Image image{size(), std::vector<uint8_t>(count_pixels(size()) * 3, 255)};
    std::vector<GifPixelType> line(frame.Width);
    for (const auto& [first, step] : frame.Interlace ? std::span<const Pass>(kInterlaced) : kPlain)
      for (int y = first; y < frame.Height; y += step) {
        check(DGifGetLine(gif_.get(), line.data(), frame.Width));
        const size_t row = frame.Top + y;
        paint(line, *palette, &image.rgb[(row * image.size.width + frame.Left) * 3]);
      }
    return image;
  }

 private:
  struct Closer {
    void operator()(GifFileType* gif) const { DGifCloseFile(gif, nullptr); }
  };

  static int read_bytes(GifFileType* gif, GifByteType* to, int count) {
    auto& rest = *static_cast<std::string_view*>(gif->UserData);
    const size_t copied = rest.copy(reinterpret_cast<char*>(to), count);
    rest.remove_prefix(copied);
    return static_cast<int>(copied);
  }

  [[noreturn]] void fail(int error) const {
    const char* const reason = rest_.empty() ? kTruncated : GifErrorString(error);
    throw ImageError(reason != nullptr ? reason : "it does not decode");
  }

  void check(int result) const {
    if (result == GIF_ERROR) fail(gif_->Error);
  }

  GifRecordType next_record() {
    GifRecordType type = UNDEFINED_RECORD_TYPE;
    check(DGifGetRecordType(gif_.get(), &type));
    return type;
  }

  void read_extension() {
    int code = 0;
    GifByteType* block = nullptr;  // Its length, and then its bytes.
    check(DGifGetExtension(gif_.get(), &code, &block));
    if (GraphicsControlBlock control{}; code == GRAPHICS_EXT_FUNC_CODE && block != nullptr &&
                                        DGifExtensionToGCB(block[0], block + 1, &control) == GIF_OK)
      transparent_ = control.TransparentColor;
    while (block != nullptr) check(DGifGetExtensionNext(gif_.get(), &block));
  }

  void paint(std::span<const GifPixelType> line, const ColorMapObject& palette,
             uint8_t* rgb) const {
    for (const int index : line) {
      if (index != transparent_ && index < palette.ColorCount) {
        const auto [red, green, blue] = palette.Colors[index];
        std::ranges::copy(std::initializer_list<uint8_t>{red, green, blue}, rgb);
      }
      rgb += 3;
    }
  }

  std::string_view rest_;
  std::unique_ptr<GifFileType, Closer> gif_;
  int transparent_ = NO_TRANSPARENT_COLOR;
};

}  // namespace

Header read_gif_header(std::string_view file) { return {Gif(file).size()}; }
Image decode_gif(std::string_view file) { return Gif(file).decode(); }

}  // namespace tessera::media
