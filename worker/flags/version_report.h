#pragma once

#include <string>

namespace lockstep {

// What --version prints: the release, and then a line of "name: value" for each further fact.
std::string VersionReport();

}  // namespace lockstep
