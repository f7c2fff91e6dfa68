// What nearly every family is made of.

#pragma once

#include "models/blocks/Attention.h"
#include "models/blocks/Decoder.h"
#include "models/blocks/Experts.h"
#include "models/families/Families.h"
