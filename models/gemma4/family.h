// Gemma 4's forward pass, which Gemma 3 shares.
#pragma once

#include <memory>

#include "models/family.h"
#include "models/gemma4/weights.h"

namespace tessera::gemma4 {

std::unique_ptr<Family> make_family(Model model);

}  // namespace tessera::gemma4
