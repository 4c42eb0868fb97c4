#pragma once

#include <string>
#include <vector>

#include "planner/explain/replanning.h"
#include "planner/explain/runners_up.h"
#include "planner/io/text/files.h"

namespace dtplan::app {

/// One offline HTML file. `rivals` may be empty.
std::string report_page(const PlannedProgram& planned, const std::string& title,
                        const std::vector<Rival>& rivals, const ExplainOptions& options);

/// page.html with its styles and scripts in place. The build makes it; see embed.cmake.
std::string_view page_template();

}  // namespace dtplan::app
