// The input is a GGUF file.
#include "tests/fuzz/weights.h"

void tessera::fuzz::test_one(std::string_view input) {
  check_weights(read_gguf, write_file("model.gguf", input));
}
