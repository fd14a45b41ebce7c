# Score raw rows with the model below, in base R. It follows the rules of score.py.
#
#   Rscript score.R rows.csv > scores.csv
#
# The file may be compressed by gzip, bzip2 or xz, or be an .rds file of a data frame. Options:
#   --keep=COLUMN  --missing=CODE  --force  --seed=1  --charset=cp1252
#   --decimal=point|comma  --date-order=dmy|mdy
# In a session, source("score.R") and then call score(your_data_frame).

# A list from names and values in turn.
named <- function(...) {
  parts <- list(...)
  is_name <- seq_along(parts) %% 2 == 1
  structure(parts[!is_name], names = as.character(parts[is_name]))
}

model <- NULL

refuse <- function(...) stop(paste0(...), call. = FALSE)
warn <- function(...) message("Warning: ", ...)

# Cells

# Each cell in one spelling, with "" for NA.
cell_text <- function(cells) {
  text <- if (is.numeric(cells)) sprintf("%.15g", cells) else enc2utf8(as.character(cells))
  text[is.na(cells)] <- ""
  text <- trimws(gsub("[\\s\u00a0\u2009\u202f]+", " ", text, perl = TRUE))
  sub("^(-?[0-9]+)\\.0$", "\\1", text)
}

# Each cell alike in any letter case, and with or without a final full stop.
fold <- function(cells) {
  text <- tolower(cell_text(cells))
  for (pair in model$rules$folds) text <- gsub(pair$from, pair$to, text, fixed = TRUE)
  sub("\\.$", "", text)
}

category_name <- function(cells) {
  text <- fold(cells)
  replace(text, text %in% model$rules$missing, "")
}

# A number's text without a limit's sign, a currency or inner spaces, and with its sign in front.
bare <- function(text) {
  text <- sub("^([<>]=?|[\u2264\u2265]) ?(?=[-\u2212+]?[.,]?\\d)", "", text, perl = TRUE)
  text <- gsub("[$\u20ac\u00a3\u00a5%]|(?<=\\d)[ '\u2019](?=\\d{3})", "", text, perl = TRUE)
  text <- trimws(gsub("\u2212", "-", text, fixed = TRUE))
  sub("^\\(([0-9.,]+)\\)$|^([0-9.,]+)-$", "-\\1\\2", text)
}

read_numbers <- function(cells, decimal) {
  if (is.numeric(cells)) return(replace(as.numeric(cells), !is.finite(cells), NA))
  text <- tolower(bare(cell_text(cells)))
  if (decimal == ".") {
    grouped <- grepl("^[+-]?[1-9]\\d{0,2}(,\\d{3})+(\\.\\d*)?$", text, perl = TRUE)
    text[grouped] <- gsub(",", "", text[grouped], fixed = TRUE)
  } else {
    pattern <- "^[+-]?([1-9]\\d{0,2}(\\.\\d{3})+|\\d*)(,\\d*)?(e[+-]?\\d+)?$"
    grouped <- grepl(pattern, text, perl = TRUE)
    text[grouped] <- chartr(",", ".", gsub(".", "", text[grouped], fixed = TRUE))
  }
  text[text == "true"] <- "1"
  text[text == "false"] <- "0"
  text[!grepl("^[+-]?(\\d+\\.?\\d*|\\.\\d+)(e[+-]?\\d+)?$", text, perl = TRUE)] <- NA
  values <- as.numeric(text)
  replace(values, !is.finite(values), NA)
}

any_numbers <- function(cells) {
  values <- read_numbers(cells, ".")
  ifelse(is.na(values), read_numbers(cells, ","), values)
}

SHORT_DATE <- "^(\\d{1,2})([/.-])(\\d{1,2})\\2(\\d{4}|\\d{2})(?: .*)?$"

# Dates as years with a fraction, in which each month is a twelfth.
read_years <- function(cells, notation) {
  text <- sub(SHORT_DATE, "\\1/\\3/\\4", cell_text(cells), perl = TRUE)
  if (endsWith(notation, "serial")) {
    days <- read_numbers(chartr(",", ".", text), ".")
    packed <- which(days > 1e7 & days < 3e7)
    text[packed] <- sub("^(....)(..)(..)$", "\\1-\\2-\\3", text[packed])
    serial <- which(days > 3000 & days < 130000)
    start <- as.POSIXct("1899-12-30", tz = "UTC")
    text[serial] <- format(start + days[serial] * 86400, "%Y-%m-%d %H:%M")
  }
  # R reads months' names in the session's language, and no date without a day.
  for (month in 1:12) {
    name <- paste0("(?i)\\b(", month.name[month], "|", month.abb[month], ")\\b")
    text <- sub(name, paste0("m", month), text, perl = TRUE)
  }
  text <- sub("^(m\\d+)[- ](\\d{4})$", "1 \\1 \\2", text, perl = TRUE)
  text <- sub("^(m\\d+) (\\d+), (\\d{4})$", "\\2 \\1 \\3", text, perl = TRUE)
  text <- sub("^(\\d+)-(m\\d+)-(\\d+)$", "\\1 \\2 \\3", text, perl = TRUE)
  text <- sub("^(\\d{4}-\\d\\d)$", "\\1-01", text, perl = TRUE)
  text <- sub("^(\\d{4})/(\\d\\d?)/(\\d)", "\\1-\\2-\\3", text, perl = TRUE)
  short <- if (startsWith(notation, "dmy")) "%d/%m" else "%m/%d"
  forms <- c(
    "^\\d+/\\d+/\\d{4}$" = paste0(short, "/%Y"), "^\\d+/\\d+/\\d\\d$" = paste0(short, "/%y"),
    "^\\d+ m\\d+ \\d{4}$" = "%d m%m %Y", "^\\d+ m\\d+ \\d\\d$" = "%d m%m %y",
    "^\\d{4}-\\d+-\\d+$" = "%Y-%m-%d", "^\\d{4}-\\d+-\\d+ " = "%Y-%m-%d %H:%M",
    "^\\d{4}-\\d+-\\d+T" = "%Y-%m-%dT%H:%M"
  )
  years <- rep(NA_real_, length(text))
  for (pattern in names(forms)) {
    rows <- grepl(pattern, text, perl = TRUE)
    when <- strptime(text[rows], forms[[pattern]], tz = "UTC")
    year <- when$year + 1900
    leap <- year %% 4 == 0 & (year %% 100 != 0 | year %% 400 == 0)
    days <- c(31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)[when$mon + 1] + (leap & when$mon == 1)
    years[rows] <- year + (when$mon + (when$mday - 1 + (when$hour + when$min / 60) / 24) / days) / 12
  }
  years
}

# A column as the feature reads it: numbers, or each cell's place among the categories.
read_feature <- function(feature, cells) {
  if (is.null(feature$reader)) {
    return(match(category_name(cells), feature$values, nomatch = length(feature$values) + 1))
  }
  switch(feature$reader,
    number = read_numbers(cells, feature$notation),
    log = {
      values <- read_numbers(cells, feature$notation)
      sign(values) * log1p(abs(values))
    },
    digits = {
      text <- cell_text(cells)
      digits <- ifelse(grepl("[0-9]", text), sub("^[^0-9]*([0-9]+).*$", "\\1", text), NA)
      as.numeric(digits) - startsWith(text, "<")
    },
    year = read_years(cells, feature$notation),
    month = floor(read_years(cells, feature$notation) %% 1 * 12 + 1e-6) + 1
  )
}

# Spell -999, -999.00 and -999,0 alike. 099 and 99,000 keep their own spellings.
as_mark <- function(cells) {
  text <- fold(cells)
  digits <- bare(text)
  plain <- grepl("^-?(0|[1-9]\\d*)([.,](?!\\d{3}$)\\d+)?(e[+-]?\\d+)?$", digits, perl = TRUE)
  plain <- plain & !grepl("^[<>\u2264\u2265]", text)
  replace(text, plain, sprintf("%.15g", as.numeric(chartr(",", ".", digits[plain]))))
}

without_marks <- function(cells, marks) {
  if (!length(marks)) return(cells)
  marked <- as_mark(cells) %in% as_mark(marks)
  for (ends in strsplit(grep(" thru ", marks, value = TRUE), " thru ")) {
    values <- any_numbers(cells)
    marked[which(values >= as.numeric(ends[1]) & values <= as.numeric(ends[2]))] <- TRUE
  }
  replace(cells, marked, NA)
}

place_of <- function(name, titles) {
  place <- match(name, titles)
  if (is.na(place)) match(fold(name), fold(titles)) else place
}

# The decimal marks or the orders of dates that some cell can only be using.
shown_notations <- function(feature, cells) {
  if (is.null(feature$reader) || feature$reader == "digits" || is.numeric(cells)) return(NULL)
  text <- unique(cell_text(cells))
  if (feature$reader %in% c("year", "month")) {
    text <- grep(SHORT_DATE, text, value = TRUE, perl = TRUE)
    part <- function(place) sub(SHORT_DATE, place, text, perl = TRUE)
    day_first <- as.numeric(part("\\1")) > 12 | part("\\2") == "."
    return(c("dmy", "mdy")[c(any(day_first), any(!day_first & as.numeric(part("\\3")) > 12))])
  }
  text <- grep("^[+-]?[1-9]\\d{0,2}[.,]\\d{3}$", bare(text), value = TRUE, invert = TRUE, perl = TRUE)
  point <- "^[+-]?([\\d,]*\\.\\d+([eE][+-]?\\d+)?|\\d{1,3}(,\\d{3}){2,})$"
  comma <- "^[+-]?([\\d.]*,\\d+([eE][+-]?\\d+)?|\\d{1,3}(\\.\\d{3}){2,})$"
  c(".", ",")[c(any(grepl(point, text, perl = TRUE)), any(grepl(comma, text, perl = TRUE)))]
}

# The features, switched to the other notation where it is stated, or the cells show only that one.
in_notation <- function(features, columns, stated) {
  others <- c("." = ",", "," = ".", dmy = "mdy", mdy = "dmy")
  own <- vapply(features, function(feature) substr(c(feature$notation, "")[1], 1, 3), "")
  shown <- Map(shown_notations, features, columns)
  switched <- others[own][mapply(identical, shown, unname(others[own]))]
  for (place in which(own != "" & !own %in% stated)) {
    other <- others[[own[place]]]
    if (other %in% stated || (other %in% switched && all(shown[[place]] == other))) {
      features[[place]]$notation <- sub(own[place], other, features[[place]]$notation, fixed = TRUE)
    }
  }
  features
}

# Whether the rows fit the model

# Whether most cells are odd, beyond what is usual, and Chernoff's bound rules out chance.
too_many <- function(odd, usual) {
  share <- if (length(odd)) mean(odd) else 0
  if (share <= (1 + usual) / 2) return(FALSE)
  allowed <- usual + model$rules$slack * (1 - usual)
  divergence <- share * log(share / allowed)
  if (share < 1) divergence <- divergence + (1 - share) * log((1 - share) / (1 - allowed))
  length(odd) * divergence > model$rules$surprise
}

code_among <- function(feature, values) {
  outside <- sort(unique(values[values < feature$low | values > feature$high]))
  codes <- outside[grepl(model$rules$code, cell_text(outside), perl = TRUE)]
  span <- range(values[!values %in% codes], feature$low, feature$high)
  for (code in codes) {
    rows <- sum(values == code)
    far <- max(span[1] - code, code - span[2]) > model$rules$code_distance * diff(span)
    shared <- rows >= max(2, model$rules$code_share * length(values))
    if (if (code < 0) far || span[1] >= 0 else far && shared) {
      return(sprintf("%.15g, in %d row(s), looks like a code for a missing value", code, rows))
    }
  }
}

other_unit <- function(feature, values) {
  usual <- feature$usual
  rules <- model$rules
  medians <- c(median(values), usual$middle)
  if (feature$reader == "log") medians <- sign(medians) * expm1(abs(medians))
  ratio <- if (prod(medians) > 0) max(abs(medians)) / min(abs(medians)) else Inf
  beyond <- function(low, high) {
    too_many(values < low, usual$below) || too_many(values > high, usual$above)
  }
  measured <- usual$low > 0 && length(unique(values)) >= rules$fewest_values
  outside <- beyond(feature$low, feature$high) && ratio > rules$ratio_outside
  if (outside || (measured && beyond(usual$low, usual$high) && ratio > rules$ratio_inside)) {
    template <- "the median is %.4g, but about %.4g is usual (range %s); check the unit"
    sprintf(template, medians[1], medians[2], feature$limits)
  }
}

# One column's empty and unknown cells, each cell's mark, and any reason to refuse it.
examine_column <- function(feature, cells, values) {
  is_category <- is.null(feature$reader)
  if (is_category) {
    empty <- category_name(cells) == ""
    unknown <- !empty & values > length(feature$values)
  } else {
    unknown <- is.na(values) & !fold(cells) %in% model$rules$no_number
    empty <- is.na(values) & !unknown
  }
  marks <- ifelse(unknown, if (is_category) "unknown category" else "unreadable", "")
  reasons <- NULL
  if (all(empty) && too_many(empty, feature$usual$empty)) reasons <- "every cell is empty"
  if (too_many(unknown[!empty], feature$usual$unknown)) {
    fault <- if (is_category) "are none of its categories" else "cannot be read"
    example <- cell_text(cells[unknown])[1]
    reasons <- sprintf("%d of %d cells, such as '%s', %s", sum(unknown), length(cells), example, fault)
  }
  if (!is.null(feature$limits)) {
    margin <- model$rules$margin * feature$scale
    outside <- which(values < feature$low - margin | values > feature$high + margin)
    marks[outside] <- paste("outside", feature$limits)
    numbers <- values[!is.na(values)]
    if (length(numbers) && feature$reader != "year") {  # new rows may well have later dates
      if (feature$reader == "number") reasons <- c(reasons, code_among(feature, numbers))
      reasons <- c(reasons, other_unit(feature, numbers))
    }
  }
  list(
    readable = !(empty | unknown), empty = all(empty), marks = marks,
    starts_with_word = !is_category && unknown[1],
    misfit = if (length(reasons)) paste0(feature$column, ": ", reasons[1])
  )
}

# Each row's marks. It stops if the rows plainly do not fit the model, unless it is forced.
examine <- function(features, columns, values, first_column, force) {
  examined <- !vapply(features, function(feature) identical(feature$reader, "month"), TRUE)
  found <- Map(examine_column, features[examined], columns[examined], values[examined])
  part <- function(name) lapply(found, `[[`, name)
  misfits <- unlist(part("misfit"))
  readable <- Reduce(`|`, part("readable"))
  if (!readable[1] && any(head(readable, 4)) && any(unlist(part("starts_with_word")))) {
    misfits <- c("the first row seems to hold units or descriptions", misfits)
  }
  labels <- cell_text(first_column)
  last <- labels[length(labels)]
  if (sub(":$", "", fold(last)) %in% model$rules$totals && sum(labels == last) == 1) {
    misfits <- c(sprintf("the last row starts with '%s', so it is no data", last), misfits)
  }
  if (length(misfits) && !force) {
    refuse(
      "The rows do not fit the model:", paste0("\n  ", misfits, ".", collapse = ""),
      "\nMend the file, or name a code as in --missing=-999. --force scores the rows as they are."
    )
  }
  for (misfit in misfits) warn(misfit, ".")
  marks <- character(length(labels))
  for (place in seq_along(found)) {
    name <- features[examined][[place]]$column
    odd <- found[[place]]$marks != ""
    marks[odd] <- paste0(marks[odd], "; ", name, ": ", found[[place]]$marks[odd])
    if (any(odd)) warn(name, ": ", sum(odd), " cell(s) are marked in the column `warning`.")
    if (found[[place]]$empty) warn(name, ": every cell is empty.")
  }
  marks[!readable] <- paste0(marks[!readable], "; no usable cell")
  if (!all(readable)) warn(sum(!readable), " row(s) have no usable cell, and are scored as they are.")
  substring(marks, 3)
}

# The model

# A feature's inputs, as (rows, inputs).
inputs_of <- function(feature, values) {
  if (is.null(feature$reader)) {
    inputs <- 1 * outer(values, seq_len(length(feature$values) + 1), "==")
    for (place in seq_along(feature$shares)) {
      share <- feature$shares[place]
      inputs[, place] <- (inputs[, place] - share) / sqrt(share * (1 - share))
    }
    return(inputs)
  }
  held <- pmin(pmax(values, feature$low), feature$high)
  inputs <- cbind((held - feature$centre) / feature$scale, if (feature$flags_missing) is.na(held))
  for (knot in feature$knots) {
    inputs <- cbind(inputs, approx(feature$knots, 1 * (feature$knots == knot), held, rule = 2)$y)
  }
  replace(inputs, is.na(inputs), 0)
}

# The model's outputs, as (rows, outputs).
scores_of <- function(features, values) {
  sums <- squares <- 0
  for (place in seq_along(features)) {
    inputs <- inputs_of(features[[place]], values[[place]])
    sums <- sums + inputs %*% matrix(features[[place]]$weights, ncol(inputs))
    squares <- squares + rowSums(inputs^2)
  }
  if (!is.null(model$row_norm)) sums <- sums * pmin(1, model$row_norm / sqrt(squares))
  sweep(sums, 2, model$biases, "+")
}

# The risk of the event by the end of each interval. Further outputs are those of competing events.
risks_of <- function(scores, intervals) {
  hazards <- pmax(scores, 0) + log1p(exp(-abs(scores)))
  risks <- matrix(0, nrow(scores), intervals)
  risk <- so_far <- 0
  for (interval in seq_len(intervals)) {
    of_causes <- hazards[, seq(interval, ncol(scores), intervals), drop = FALSE]
    total <- pmax(rowSums(of_causes), 1e-300)
    risks[, interval] <- risk <- risk + exp(-so_far) * -expm1(-total) * of_causes[, 1] / total
    so_far <- so_far + total
  }
  risks
}

# Each row's threshold, drawn by its group's rule. A row of an unknown group gets 0.
group_thresholds <- function(column_of) {
  groups <- model$groups
  if (!length(groups$columns)) refuse("the model names no columns that make its groups.")
  words <- unlist(strsplit(names(groups$rules), " and ", fixed = TRUE))
  parts <- lapply(groups$columns, function(name) {
    text <- cell_text(column_of(name))
    if (name %in% names(groups$bands)) {
      bands <- groups$bands[[name]]
      text <- cell_text(bands$names[findInterval(any_numbers(text), bands$cuts) + 1])
    }
    text[category_name(text) == "" & !text %in% words] <- "(missing)"
    quoted <- length(groups$columns) > 1 & grepl("(^| )and( |$)|\"", text)
    ifelse(quoted, paste0('"', gsub('(["\\\\])', "\\\\\\1", text), '"'), text)
  })
  row_names <- do.call(paste, c(parts, sep = " and "))
  places <- vapply(unique(row_names), place_of, 0, names(groups$rules))
  places <- places[match(row_names, unique(row_names))]
  if (anyNA(places)) warn(sum(is.na(places)), " row(s) are of no group, and get the threshold 0.")
  rule <- function(part) vapply(groups$rules, `[[`, 0, part)[places]
  coins <- runif(length(places))
  drawn <- ifelse(coins < rule("chance_above_middle"), rule("middle"), rule("high"))
  drawn <- ifelse(coins < rule("chance_above_low"), rule("low"), drawn)
  replace(drawn, is.na(places), 0)
}

# The columns that the model's task prints, as a list.
predictions <- function(scores, column_of) {
  titled <- function(matrix, titles) structure(split(matrix, col(matrix)), names = titles)
  if (!is.null(model$quantity)) {
    return(list(prediction = model$quantity$centre + model$quantity$scale * scores[, 1]))
  }
  if (!is.null(model$times)) {
    ends <- model$times$ends
    return(titled(round(risks_of(scores, length(ends)), 8), sprintf("risk by %.10g", ends)))
  }
  if (is.null(model$classes)) return(titled(scores, paste("output", seq_len(ncol(scores)))))
  chosen <- max.col(scores, "first")
  if (length(model$classes) == 2) {
    threshold <- if (is.null(model$groups)) c(model$threshold, 0)[1] else group_thresholds(column_of)
    chosen <- 1 + (scores[, 2] - scores[, 1] > threshold)
  }
  result <- list(prediction = model$classes[chosen])
  if (!model$probabilities) return(result)
  odds <- exp(scores - apply(scores, 1, max))
  c(result, titled(round(odds / rowSums(odds), 8), paste("probability of", model$classes)))
}

# Score a data frame of raw rows. The arguments are as the options at the top of this file.
score <- function(rows, keep = NULL, missing = NULL, force = FALSE, decimal = NULL,
                  date_order = NULL) {
  if (!is.data.frame(rows) || !nrow(rows)) refuse("give a data frame that has rows.")
  of_features <- vapply(model$features, `[[`, "", "column")
  needed <- unique(c(of_features, model$groups$columns, keep))
  absent <- needed[is.na(vapply(needed, place_of, 0, names(rows)))]
  if (length(absent)) refuse("The rows lack the columns ", toString(sQuote(absent, FALSE)), ".")
  as_given <- function(name) rows[[place_of(name, names(rows))]]
  column_of <- function(name) without_marks(as_given(name), c(model$missing[[name]], missing))

  columns <- lapply(of_features, column_of)
  stated <- c(c(point = ".", comma = ",")[decimal], date_order)
  features <- in_notation(model$features, columns, stated)
  values <- Map(function(feature, cells) {
    distinct <- unique(cells)
    read_feature(feature, distinct)[match(cells, distinct)]
  }, features, columns)
  marks <- examine(features, columns, values, rows[[1]], force)
  kept <- structure(lapply(keep, as_given), names = keep)
  result <- c(kept, predictions(scores_of(features, values), column_of), list(warning = marks))
  structure(lapply(result, unname), class = "data.frame", row.names = seq_len(nrow(rows)))
}

# Files

read_lines <- function(path, encoding) {
  connection <- gzfile(path, "rb")  # which also opens plain, bzip2 and xz files
  on.exit(close(connection))
  chunks <- list(raw())
  while (length(chunk <- readBin(connection, "raw", 2^24))) chunks <- c(chunks, list(chunk))
  text <- tryCatch(iconv(list(unlist(chunks)), encoding, "UTF-8"), error = function(error) NA)
  if (is.na(text) || !validUTF8(text)) {
    refuse("it is no ", encoding, " text. Save it as CSV, or try --charset=cp1252 or utf-16.")
  }
  lines <- strsplit(gsub("\r\n?", "\n", text, useBytes = TRUE), "\n", fixed = TRUE, useBytes = TRUE)
  lines <- lines[[1]]
  Encoding(lines) <- "UTF-8"
  sub("^\ufeff", "", lines)
}

# Every cell as text. The separator and the header are those that show most of the model's columns.
read_rows <- function(path, encoding) {
  if (!file.exists(path)) refuse("there is no such file.")
  if (endsWith(tolower(path), ".rds")) return(readRDS(path))
  lines <- read_lines(path, encoding)
  if (!any(nzchar(trimws(lines)))) refuse("the file is empty.")
  wanted <- fold(vapply(model$features, `[[`, "", "column"))
  tops <- expand.grid(line = head(seq_along(lines), 200), mark = c(",", ";", "\t", "|", ""))
  cells_of <- function(line, mark) {
    suppressWarnings(scan(text = line, what = "", sep = mark, quote = '"', quiet = TRUE))
  }
  shown <- function(line, mark) sum(wanted %in% fold(cells_of(lines[line], mark)))
  best <- tops[which.max(mapply(shown, tops$line, as.character(tops$mark))), ]
  mark <- as.character(best$mark)
  lines <- lines[best$line:length(lines)]
  if (mark != "") lines <- gsub(paste0("([", mark, "]) +\""), "\\1\"", lines)
  counts <- count.fields(textConnection(lines), mark, '"', comment.char = "")
  grid <- withCallingHandlers(
    read.table(
      text = lines, sep = mark, quote = '"', colClasses = "character", na.strings = NULL,
      comment.char = "", fill = TRUE, col.names = seq_len(max(counts, na.rm = TRUE))
    ),
    warning = function(problem) refuse(conditionMessage(problem), "; look for a stray quote.")
  )
  filled <- matrix(trimws(as.matrix(grid)) != "", nrow(grid))
  width <- max(which(filled[1, ]))
  if (any(filled[, -seq_len(width)])) refuse("a row has more cells than the header's ", width, ".")
  is_header <- Reduce(`&`, lapply(grid, function(cells) cells == cells[1]))
  rows <- grid[rowSums(filled) > 0 & !is_header, seq_len(width), drop = FALSE]
  if (!nrow(rows)) refuse("the table has no rows.")
  empty <- sum(head(rowSums(filled), max(which(rowSums(filled) > 0))) == 0)
  if (empty) warn(empty, " empty row(s) among the others get no result; see --keep.")
  structure(rows, names = cell_text(unlist(grid[1, seq_len(width)])))
}

# Print CSV in UTF-8. Text that a spreadsheet would run as a formula gets a leading apostrophe.
print_csv <- function(table) {
  spell <- function(cells) {
    text <- if (is.character(cells)) enc2utf8(cells) else cell_text(cells)
    number <- grepl("^([+-]?(\\d+\\.?\\d*|\\.\\d+)([eE][+-]?\\d+)?|-)$", text, perl = TRUE)
    risky <- grepl("^(\\s*[=+@-]|[\t\r])", text, perl = TRUE) & !number
    text[risky] <- paste0("'", text[risky])
    ifelse(grepl('[",\r\n]', text), paste0('"', gsub('"', '""', text), '"'), text)
  }
  body <- do.call(paste, c(unname(lapply(table, spell)), sep = ","))
  writeLines(c(paste(spell(names(table)), collapse = ","), body), useBytes = TRUE)
}

main <- function(arguments) {
  for (locale in c("C.UTF-8", "en_US.UTF-8")) {  # without which no accented letter has a case
    if (!l10n_info()[["UTF-8"]]) suppressWarnings(Sys.setlocale("LC_CTYPE", locale))
  }
  known <- "^--(force|(keep|missing|charset)=.+|seed=\\d+|decimal=(point|comma)|date-order=(dmy|mdy))$"
  path <- arguments[!grepl(known, arguments, perl = TRUE)]
  if (length(path) != 1 || startsWith(path, "--")) {
    refuse("give one file, and any of the options at the top of score.R, each as --name=value.")
  }
  option <- function(name) {
    prefix <- paste0("--", name, "=")
    values <- substring(arguments[startsWith(arguments, prefix)], nchar(prefix) + 1)
    if (length(values)) values
  }
  if (length(option("seed"))) set.seed(as.integer(option("seed")[1]))
  rows <- read_rows(path, c(option("charset"), "UTF-8")[1])
  force <- "--force" %in% arguments
  print_csv(score(rows, option("keep"), option("missing"), force, option("decimal"), option("date-order")))
}

if (sys.nframe() == 0) {
  tryCatch(main(commandArgs(trailingOnly = TRUE)), error = function(error) {
    if (grepl("SIGPIPE", conditionMessage(error))) quit()  # as after `| head`
    message("Cannot score the file: ", conditionMessage(error))
    quit(status = 1)
  })
}
