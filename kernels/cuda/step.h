// Kernels that keep a rank's two tables, of pages and of tokens.
#pragma once

#include <cstdint>

#include "kernels/cuda/kernels.h"
#include "kernels/sampling.h"

namespace lockstep::cuda {

struct PageEntry {
  int64_t index;
  int64_t page;
};

// Enters the step's new pages, and those of its tokens that are not kSampled.
struct BeginStepParams {
  const RowInput* rows;
  int num_rows;
  TokenTable history;
  const PageEntry* pages;
  int num_pages;
  int32_t* page_table;
};
void BeginStep(const BeginStepParams& params, Stream stream);

// Enters each sampled token after the row that it was sampled from.
struct StoreSamplesParams {
  const Readout* readouts;
  const ReadoutResult* results;
  int num_readouts;
  const RowInput* rows;
  TokenTable history;
};
void StoreSamples(const StoreSamplesParams& params, Stream stream);

}  // namespace lockstep::cuda
