#pragma once

#include "planner/solver/prices.h"
