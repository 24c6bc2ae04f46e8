#include "cuda/kernel.h"

#include "plumbing.h"
