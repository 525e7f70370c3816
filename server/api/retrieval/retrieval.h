// Embeddings and reranking. Each input is a prompt, from which the engine generates nothing.
#pragma once

#include "server/api/dialect.h"

namespace tessera::retrieval {

// These throw ApiError.
Job read_openai_embeddings(const Field& body, const ServedModel& model);  // /v1/embeddings
Job read_llama_embeddings(const Field& body, const ServedModel& model);   // /embedding
Job read_either_embeddings(const Field& body, const ServedModel& model);  // /embeddings
Job read_rerank(const Field& body, const ServedModel& model);

// Refuses a model that has another task, and names the route that it does serve.
void require_task(const ServedModel& model, Task task);

}  // namespace tessera::retrieval
