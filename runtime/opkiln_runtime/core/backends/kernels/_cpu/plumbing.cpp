#include "cpu/kernel.h"

#include "plumbing.h"
