#include "planner/cost/hardware/presets.h"

#include "planner/base/quantities.h"
#include "planner/base/text.h"
#include "planner/cost/hardware/cluster_json.h"

namespace dtplan {
namespace io {

// The build writes these.
std::vector<std::string_view> shipped_gpu_texts();
std::vector<std::string_view> shipped_fabric_texts();
std::vector<std::string_view> shipped_framework_texts();

}  // namespace io

namespace {

constexpr std::string_view kDefaultGpu = "h100";

/// The files of one folder, by their "name".
class Shelf {
 public:
  Shelf(const char* noun, const std::vector<std::string_view>& texts) : noun_(noun) {
    for (const std::string_view text : texts) {
      files_.push_back(io::Json::parse(text));
      names_.push_back(files_.back()["name"]);
    }
  }

  const std::vector<std::string>& names() const { return names_; }
  io::Field operator[](std::string_view typed) const {
    const std::string name = lowercase(trim(typed));
    const auto found = std::ranges::find(names_, name);
    if (found == names_.end())
      throw InputError("'{}' is not a {}; give one of {}{}", typed, noun_, join(names_, ", "),
                       did_you_mean(name, names_));
    return io::Field(files_[found - names_.begin()]);
  }

 private:
  const char* noun_;
  std::vector<io::Json> files_;
  std::vector<std::string> names_;
};

const Shelf& shipped_gpus() {
  static const Shelf shelf("preset", io::shipped_gpu_texts());
  return shelf;
}

const Shelf& shipped_fabrics() {
  static const Shelf shelf("fabric", io::shipped_fabric_texts());
  return shelf;
}

const Shelf& shipped_frameworks() {
  static const Shelf shelf("framework", io::shipped_framework_texts());
  return shelf;
}

}  // namespace

const Cluster& default_cluster() {
  static const Cluster cluster = io::whole_cluster_from_json(shipped_gpus()[kDefaultGpu]);
  return cluster;
}

const std::vector<Cluster>& cluster_presets() {
  static const std::vector<Cluster> presets = [] {
    std::vector<Cluster> all = {default_cluster()};
    for (const std::string& name : shipped_gpus().names()) {
      if (name != kDefaultGpu) all.push_back(cluster_preset(name));
    }
    return all;
  }();
  return presets;
}

std::vector<std::string> fabric_names() { return shipped_fabrics().names(); }
std::vector<std::string> framework_names() { return shipped_frameworks().names(); }

bool names_a_preset(std::string_view text) {
  return std::ranges::count(shipped_gpus().names(), lowercase(trim(text.substr(0, text.find('+'))))) > 0;
}

Cluster cluster_preset(std::string_view text) {
  const size_t plus = text.rfind('+');
  if (plus == std::string_view::npos)
    return lowercase(trim(text)) == kDefaultGpu ? default_cluster()
                                                : io::cluster_from_json(shipped_gpus()[text]);
  Cluster cluster = cluster_preset(text.substr(0, plus));
  set_fabric(text.substr(plus + 1), cluster);
  cluster.name += "+" + lowercase(trim(text.substr(plus + 1)));
  return cluster;
}

void set_fabric(std::string_view text, Cluster& cluster) {
  const size_t colon = text.find(':');
  const io::Field file = shipped_fabrics()[text.substr(0, colon)];
  const bool is_in_node = file.flag_or("inside_node", false);
  NetworkLevel& level = is_in_node ? cluster.levels.front() : cluster.levels.back();
  if (is_in_node) level.gpus = cluster.host.gpus;
  io::read_level(file["level"], level);
  if (colon == std::string_view::npos) return;
  const double gigabits = parse_real(trim(text.substr(colon + 1))).value_or(0);
  if (!(gigabits >= 0.1 && gigabits <= 1e6))
    throw InputError("'{}': after the colon goes each GPU's share of the line rate in Gb/s, as in roce:200",
                     text);
  level.gb_per_s = gigabits / 8 * file["usable_share"].real();
}

void set_framework(std::string_view name, Cluster& cluster) {
  const io::Field file = shipped_frameworks()[name];
  cluster.framework = {};
  cluster.host.op_us = cluster.host.collective_us = 0;
  io::read_framework(file, cluster);
}

}  // namespace dtplan
