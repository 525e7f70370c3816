// Decodes each file that its arguments name into FILE.ppm, or says why not in FILE.error.
#include <fstream>
#include <span>
#include <sstream>
#include <string>

#include "media/decode/decode.h"

int main(int argc, char** argv) {
  using namespace tessera;
  for (const std::string path : std::span(argv, argc).subspan(1)) {
    const std::string file = (std::ostringstream() << std::ifstream(path).rdbuf()).str();
    try {
      const ImageSize size = read_image_size(file);
      const Image image = decode_image(file);
      if (image.size != size) return 1;
      std::ofstream(path + ".ppm") << "P6 " << size.width << ' ' << size.height << " 255\n"
                                   << std::string(image.rgb.begin(), image.rgb.end());
    } catch (const ImageError& error) {
      std::ofstream(path + ".error") << error.what();
    }
  }
}
