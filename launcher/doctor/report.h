#pragma once

#include <span>
#include <string>

#include "launcher/doctor/findings.h"

namespace lockstep {

// Each host, the all-reduce, the findings and a verdict.
std::string TextReport(const Examination& examination, std::span<const Finding> findings);

// One line: {"ok", "findings": [{"severity", "hosts", "problem", "fix"}], "model", "ranks"}.
std::string JsonReport(const Examination& examination, std::span<const Finding> findings);

}  // namespace lockstep
