#include <webp/demux.h>

#include <memory>

#include "media/decode/formats.h"

namespace tessera::media {
namespace {

WebPData data_of(std::string_view file) {
  return {reinterpret_cast<const uint8_t*>(file.data()), file.size()};
}

}  // namespace

Header read_webp_header(std::string_view file) {
  const WebPData data = data_of(file);
  const std::unique_ptr<WebPDemuxer, void (*)(WebPDemuxer*)> chunks(WebPDemux(&data),
                                                                    WebPDemuxDelete);
  if (!chunks) throw ImageError("its chunks are malformed, or the file ends too soon");
  Header header{{static_cast<int>(WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_WIDTH)),
                 static_cast<int>(WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_HEIGHT))}};
  WebPChunkIterator exif;
  if (WebPDemuxGetChunk(chunks.get(), "EXIF", 1, &exif) != 0)
    header.exif.assign(exif.chunk.bytes, exif.chunk.bytes + exif.chunk.size);
  WebPDemuxReleaseChunkIterator(&exif);
  return header;
}

// A still image is an animation of one frame.
Image decode_webp(std::string_view file) {
  const WebPData data = data_of(file);
  const std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> decoder(
      WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
  WebPAnimInfo info;
  uint8_t* rgba = nullptr;
  int timestamp = 0;
  if (!decoder || WebPAnimDecoderGetInfo(decoder.get(), &info) == 0 ||
      WebPAnimDecoderGetNext(decoder.get(), &rgba, &timestamp) == 0)
    throw ImageError("its pixels do not decode");
  const ImageSize size{static_cast<int>(info.canvas_width), static_cast<int>(info.canvas_height)};
  return over_white(size, {rgba, count_pixels(size) * 4});
}

}  // namespace tessera::media
