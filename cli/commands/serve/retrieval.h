// How a model that embeds or ranks wants its texts, and gives its scores.
#pragma once

#include "server/api/retrieval/model.h"
#include "weights/model_files.h"

namespace tessera::cli {

Retrieval read_retrieval(const ModelFiles& files, const Pooler& pooler);

}  // namespace tessera::cli
