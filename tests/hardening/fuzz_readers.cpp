// One libFuzzer target for each reader, picked with --reader=NAME. A reader may accept its input or throw an
// Error. Anything else, and any sanitizer's report, is a find.
#include <spdlog/spdlog.h>
#include <sys/mman.h>
#include <unistd.h>

#include <functional>
#include <map>

#include "planner/base/text.h"
#include "planner/io/configs/model_config.h"
#include "planner/io/documents.h"
#include "planner/io/graphs/pt2_archive.h"
#include "planner/io/graphs/safetensors.h"
#include "planner/io/hardware/measurement_files.h"
#include "planner/io/problems/iopddl_reader.h"
#include "planner/models/decoder/decoder.h"
#include "planner/plan/verify.h"

namespace {

using namespace dtplan;

void read_document(const std::string& path) {
  io::Document document = io::open_document(path);
  if (const Plan* plan = std::get_if<Plan>(&document.contents)) {
    verify(*plan);
  } else if (const Model& model = document.model(); model.mesh) {
    const Pins pins(model, *model.mesh);
  }
}

/// A line each: a mesh, a size, a symbolic size and a placement.
void read_flags(const std::string& path) {
  const std::string text = io::read_file(path);
  const std::vector<std::string_view> lines = split(text, '\n');
  if (lines.size() < 4) return;
  const Mesh mesh = Mesh::parse(lines[0]);
  parse_bytes(lines[1]);
  io::evaluate_size(lines[2], {{"s0", 7}});
  const TensorType type{{12, 0, 7}};
  const Placement placement = parse_placement(split_placement(lines[3]), type, mesh);
  if (parse_placement(format_placement(placement, type.shape, mesh), type, mesh) != placement) std::abort();
}

void read_family(const std::string& path) {
  const io::Json config = io::parse_json(R"({"model_type": "granite", "vocab_size": 9, "hidden_size": 8,
      "intermediate_size": 4, "num_hidden_layers": 2, "num_attention_heads": 2})");
  models::decoder_graph(io::decoder_from_config(config, {2, 8, false, {}, {path}}));
}

using Reader = std::function<void(const std::string&)>;

const std::map<std::string, Reader> kReaders = {
    {"graph", read_document},
    {"plan", read_document},
    {"export", read_document},
    {"archive", [](const std::string& path) { io::Pt2Archive(path).weights(), read_document(path); }},
    {"config",
     [](const std::string& path) {
       io::open_model_config(path, {2, 8, false, {{"num_hidden_layers", "1"}}});
     }},
    {"family", read_family},
    {"rules", [](const std::string& path) { io::open_rules({path}); }},
    {"cluster", io::open_cluster},
    {"mesh", io::open_mesh},
    {"safetensors", io::read_safetensors},
    {"problem", io::read_iopddl},
    {"log", [](const std::string& path) { io::open_measurements({path}, {}); }},
    {"flags", read_flags},
};

const Reader* reader = nullptr;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  spdlog::set_level(spdlog::level::off);
  for (const auto& [name, own] : kReaders) {
    if (std::count(*argv, *argv + *argc, "--reader=" + name) > 0) reader = &own;
  }
  if (reader != nullptr) return 0;
  for (const auto& entry : kReaders) fmt::print(stderr, "--reader={}\n", entry.first);
  std::exit(2);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const int file = ::memfd_create("input", 0);
  if (::ftruncate(file, 0) != 0 || ::pwrite(file, data, size, 0) != static_cast<ssize_t>(size)) std::abort();
  try {
    (*reader)(fmt::format("/proc/self/fd/{}", file));
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
