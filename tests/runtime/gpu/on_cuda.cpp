#include "tests/runtime/gpu/support.h"

namespace dtplan::test {

runtime::gpu::Driver& driver_under_test() {
  runtime::gpu::cuda_driver().device_count();
  return runtime::gpu::cuda_driver();
}

int default_case_stride() { return 1; }

}  // namespace dtplan::test
