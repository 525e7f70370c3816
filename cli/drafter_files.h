// What a file's header tells of whether it can draft for a model.
#pragma once

#include "weights/model_files.h"

namespace tessera::cli {

bool takes_mtp_head(const ModelFiles& model);  // A GGUF of a family whose heads tessera can run.
bool holds_mtp_head(const ModelFiles& files);

// Refuses a kind of drafter that tessera lacks, and one whose tokens are not the model's. It can
// serve as a ModelCheck.
void check_drafter(const ModelFiles& drafter, const ModelFiles& model);

}  // namespace tessera::cli
