#pragma once

#include <dlfcn.h>

namespace lockstep::cuda {

// A function from one of the driver's libraries, which stays loaded; null if there is none. They
// come with the driver and not the toolkit, so the module cannot be linked to them.
template <typename Function>
Function* FindFunction(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_LAZY);
  return handle ? reinterpret_cast<Function*>(dlsym(handle, name)) : nullptr;
}

}  // namespace lockstep::cuda
