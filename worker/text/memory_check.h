#pragma once
#include "worker/base/memory_check.h"
