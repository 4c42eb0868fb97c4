#include "runtime/host/modules.h"

namespace dtplan::runtime {

std::filesystem::path loadable_module(std::string_view file_name) {
  std::error_code ignored;
  const std::filesystem::path folder = std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
  const bool is_beside = std::filesystem::exists(folder / file_name, ignored);
  return (is_beside ? folder : folder / DTPLAN_MODULE_DIR) / file_name;
}

}  // namespace dtplan::runtime
